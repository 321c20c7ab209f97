#include "helper.h"

#include "keeper.h"
#include "operands.h"
#include "warnings.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

// The helper gets so many seconds for its start and its kernels, and then far more than the slowest way would take.
enum { PATIENT_SECONDS = 300, MOST_FAILURES_IN_A_ROW = 3 };
#define LEAST_WORK_IN_A_SECOND(call) ((call)->forced ? 1000000 : 1000000000)

// Threads take turns with the one helper of their process.
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_turn_lost;  // A signal's handler has jumped out of a call, and will never end its turn.
static struct keeper keeper;
static pid_t owner;
static int failures;
static char *shared;
static size_t mapped;
static struct call packed;  // These two are not on the stack, since a fiber's may be small.
static char remark[512];

static void unmap(void) {
    if (mapped) munmap(shared, mapped);
    mapped = 0;
}

static void stop_helper(void) {
    stop_keeper(&keeper);
    unmap();
}

static void forget_parents_helper(void) {
    forget_keeper(&keeper);
    mapped = 0, failures = 0, owner = getpid();
}

static void after_fork(void) {
    turn = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    is_turn_lost = false;
    forget_parents_helper();
}

__attribute__((constructor)) static void load(void) { pthread_atfork(NULL, NULL, after_fork); }

// The helper would end by itself, but only a moment after the program.
__attribute__((destructor)) static void unload(void) {
    if (pthread_mutex_trylock(&turn)) return;
    if (owner == getpid()) stop_helper();
    pthread_mutex_unlock(&turn);
}

static word patience(const struct call *call) {
    return PATIENT_SECONDS + (word)(call->work / LEAST_WORK_IN_A_SECOND(call));
}

static bool send_phase(enum phase phase) {
    packed.phase = (int8_t)phase, packed.mapped = (word)mapped;
    ssize_t sent;
    do sent = has_socket(&keeper) ? send(keeper.socket, &packed, REQUEST_BYTES, MSG_NOSIGNAL) : 0;
    while (sent < 0 && errno == EINTR);
    return sent == REQUEST_BYTES;
}

// Maps the shared memory anew. A child must not inherit it, and a core file has no use for it.
static void map_file(int file) {
    unmap();
    shared = mmap(NULL, (size_t)packed.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (shared == MAP_FAILED) return;
    mapped = (size_t)packed.bytes;
    madvise(shared, mapped, MADV_DONTFORK);
    madvise(shared, mapped, MADV_DONTDUMP);
}

// An answer is the request with its outcome, then a remark for the user, and perhaps the shared memory's file.
// The program's signal handlers run while this waits, as they would during the original routine.
static bool await_answer(void) {
    struct pollfd socket = {keeper.socket, POLLIN, 0};
    for (word seconds = patience(&packed), ready = 0; ready <= 0;) {
        const word before = now();
        ready = poll(&socket, 1, 1000);
        seconds -= now() / SECOND != before / SECOND;  // So time for which the job was suspended does not count.
        if (!has_socket(&keeper) || seconds < 0) return false;
    }
    union { struct cmsghdr header; char bytes[CMSG_SPACE(sizeof(int))]; } control;
    struct iovec parts[] = {{&packed, REQUEST_BYTES}, {remark, sizeof remark - 1}};
    struct msghdr message = {
        .msg_iov = parts, .msg_iovlen = 2, .msg_control = &control, .msg_controllen = sizeof control};
    const ssize_t size = recvmsg(keeper.socket, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
    if (size < REQUEST_BYTES) return false;
    remark[size - REQUEST_BYTES] = 0;
    if (CMSG_FIRSTHDR(&message) && control.header.cmsg_type == SCM_RIGHTS) {
        int file;
        memcpy(&file, CMSG_DATA(&control.header), sizeof file);
        map_file(file);
    }
    return true;
}

static void decline(const char *why) {
    packed.outcome = DECLINED;
    strcpy(packed.why, why);
}

// Leaves the answer in `packed`. Returns false if the helper failed, and then nothing has been written.
static bool converse(const struct call *call, unsigned *exceptions) {
    packed = *call;
    pack_operands(call, &packed);
    if (!send_phase(ASK)) {  // There is no helper yet, or it ended while it was idle.
        stop_helper();
        if (!start_keeper(&keeper) || !send_phase(ASK)) return false;
    }
    if (!await_answer()) return false;
    if (packed.outcome < NATIVE) return true;
    if (mapped < (size_t)packed.bytes) {
        decline("the memory for a copy of the operands cannot be mapped");
    } else {
        const unsigned seen = copy_in(call, &packed, shared);
        if (!send_phase(RUN)) return false;
        prepare_results(call, &packed, shared);
        if (!await_answer()) return false;
        if (packed.outcome >= NATIVE) *exceptions = copy_out(call, &packed, shared, seen);
    }
    send_phase(DONE);
    struct rlimit limit;
    if (!getrlimit(RLIMIT_AS, &limit) && limit.rlim_cur != RLIM_INFINITY) unmap();  // The program may need the room.
    return true;
}

static bool take_turn(const struct call *call) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += is_turn_lost ? 0 : patience(call);
    is_turn_lost = pthread_mutex_timedlock(&turn, &deadline) != 0;
    return !is_turn_lost;
}

unsigned offer_to_helper(struct call *call) {
    unsigned exceptions = 0;
    int cancellation;
    call->outcome = FAILED;
    if (!take_turn(call)) return 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    if (owner != getpid()) forget_parents_helper();
    bool is_answered = false;
    int tries = call->has_no_original ? MOST_FAILURES_IN_A_ROW : failures < MOST_FAILURES_IN_A_ROW;
    while (tries-- && !is_answered) {
        is_answered = converse(call, &exceptions);
        failures = is_answered ? 0 : failures + 1;
        if (!is_answered) stop_helper();
    }
    if (is_answered) {
        const size_t answer = offsetof(struct call, ran_on_gpu);
        memcpy((char *)call + answer, (char *)&packed + answer, REQUEST_BYTES - answer);
        if (call->refused == EVERY_CALL) stop_helper();
    }
    if (call->outcome == FAILED)
        warn_once(call, is_answered ? remark : "ozaki's helper process ended, or did not start");
    else if (*remark) say("ozaki: warning: ", remark, NULL);
    pthread_mutex_unlock(&turn);
    pthread_setcancelstate(cancellation, NULL);
    return exceptions;
}
