#include "keeper.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#ifndef SYS_close_range
#define SYS_close_range 436
#endif

enum { STACK = 1 << 16, MOST_DESCRIPTORS = 1 << 20, HIGH_DESCRIPTOR = 900, SIGNAL_SET_BYTES = 8 };

// These run in the program's memory but on no thread of its own, so they make only raw system calls.
#define BARE __attribute__((no_sanitize("address", "thread", "undefined")))

// Sanitizers take every call of clone, but not of this other name for it, to be a fork.
extern int __clone(int (*function)(void *), void *stack, int flags, void *argument, ...);

static const char START[] = "import os, sys; sys.path[:] = os.environ['OZAKI_PYTHON_PATH'].split(os.pathsep); "
                            "from ozaki.hooks.preload.helper import main; main()";

struct launch {
    char helpers_stack[STACK], keepers_stack[STACK];
    uint64_t default_action[4], child_signal;
    struct pollfd watched[2];
    long socket, descriptors;
    int shares_memory;
    const char *arguments[5];
    char *environment[];
};

static BARE int become_helper(void *argument) {
    const struct launch *launch = argument;
    syscall(SYS_execve, launch->arguments[0], launch->arguments, launch->environment);
    return 127;
}

// It shares errno with the thread that started it. That thread waits for the helper while any call here can fail.
static BARE int keep(void *argument) {
    struct launch *launch = argument;
    syscall(SYS_setsid);  // So the terminal's signals do not come here.
    syscall(SYS_rt_sigaction, SIGCHLD, launch->default_action, NULL, SIGNAL_SET_BYTES);
    if (launch->socket) syscall(SYS_dup3, launch->socket, 0, 0);
    syscall(SYS_fcntl, 0, F_SETFD, 0);
    if (syscall(SYS_close_range, 1, ~0U, 0))
        for (long descriptor = 1; descriptor < launch->descriptors; descriptor++) syscall(SYS_close, descriptor);
    for (int stream = 1; stream <= 2; stream++) syscall(SYS_openat, AT_FDCWD, "/dev/null", O_WRONLY);
    launch->watched[1].fd = (int)syscall(SYS_signalfd4, -1, &launch->child_signal, SIGNAL_SET_BYTES, O_CLOEXEC);

    const int flags = SIGCHLD | (launch->shares_memory ? CLONE_VM | CLONE_VFORK : 0);
    const long helper = __clone(become_helper, launch->helpers_stack + STACK, flags, launch);
    syscall(SYS_chdir, "/");
    if (helper > 0) {
        // This returns when the program hangs up, or when the helper ends or is stopped.
        syscall(SYS_ppoll, launch->watched, LENGTH(launch->watched), NULL, NULL, SIGNAL_SET_BYTES);
        syscall(SYS_kill, helper, SIGKILL);
        syscall(SYS_shutdown, 0, SHUT_RDWR);
        syscall(SYS_wait4, helper, NULL, 0, NULL);
    }
    return 0;
}

static struct launch *new_launch(struct keeper *keeper) {
    size_t count = 0, kept = 0;
    while (environ && environ[count]) count++;
    keeper->size = sizeof(struct launch) + (count + 1) * sizeof(char *);
    keeper->memory = mmap(NULL, keeper->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (keeper->memory == MAP_FAILED) return NULL;
    struct launch *launch = keeper->memory;
    for (size_t index = 0; index < count && environ[index]; index++)
        if (strncmp(environ[index], "LD_PRELOAD=", strlen("LD_PRELOAD="))) launch->environment[kept++] = environ[index];
    const char *const arguments[] = {variable("OZAKI_PYTHON"), "-I", "-c", START, NULL};
    memcpy(launch->arguments, arguments, sizeof arguments);

    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    launch->descriptors = limit.rlim_max < MOST_DESCRIPTORS ? (long)limit.rlim_max : MOST_DESCRIPTORS;
    launch->child_signal = UINT64_C(1) << (SIGCHLD - 1);
    launch->watched[1].events = POLLIN;
    launch->shares_memory = !strstr(variable("LD_PRELOAD"), "vgpreload");  // Valgrind would stop at such a clone.
    return launch;
}

// Moves a descriptor out of the way, so that the program's own files get the numbers that they would without us.
static int moved_up(int descriptor) {
    int high = fcntl(descriptor, F_DUPFD_CLOEXEC, HIGH_DESCRIPTOR);
    if (high < 0) high = fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(descriptor);
    return high;
}

bool start_keeper(struct keeper *keeper) {
    int ends[2];
    struct stat file;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends)) return false;
    *keeper = (struct keeper){.socket = moved_up(ends[0]), .memory = MAP_FAILED};
    struct launch *launch = keeper->socket >= 0 && !fstat(keeper->socket, &file) ? new_launch(keeper) : NULL;
    if (launch) {
        sigset_t all, before;
        sigfillset(&all);
        keeper->device = file.st_dev, keeper->inode = file.st_ino, launch->socket = ends[1];
        pthread_sigmask(SIG_SETMASK, &all, &before);
        keeper->pid = __clone(keep, launch->keepers_stack + STACK, launch->shares_memory ? CLONE_VM : 0, launch);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    close(ends[1]);
    if (keeper->pid > 0) return true;
    if (launch) munmap(keeper->memory, keeper->size);
    if (keeper->socket >= 0) close(keeper->socket);
    *keeper = (struct keeper){0};
    return false;
}

bool has_socket(const struct keeper *keeper) {
    struct stat file;
    return keeper->pid && !fstat(keeper->socket, &file) && file.st_dev == keeper->device &&
           file.st_ino == keeper->inode;
}

void forget_keeper(struct keeper *keeper) {
    if (has_socket(keeper)) close(keeper->socket);
    *keeper = (struct keeper){0};
}

// The keeper's memory is left alone if it does not end in time, as when the program has a copy of the socket.
void stop_keeper(struct keeper *keeper) {
    if (has_socket(keeper)) shutdown(keeper->socket, SHUT_RDWR);
    for (const word deadline = now() + 5 * SECOND; keeper->pid && now() < deadline; usleep(500)) {
        if (!waitpid(keeper->pid, NULL, __WALL | WNOHANG)) continue;
        munmap(keeper->memory, keeper->size);
        break;
    }
    forget_keeper(keeper);
}
