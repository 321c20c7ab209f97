#include "warnings.h"

#include <stdarg.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

static struct stat at_start;
static bool has_started;

__attribute__((constructor)) static void note_standard_error(void) {
    fstat(STDERR_FILENO, &at_start);
    has_started = true;
}

void say(const char *first, ...) {
    struct stat file;
    if (fstat(STDERR_FILENO, &file)) return;
    if (has_started && (file.st_dev != at_start.st_dev || file.st_ino != at_start.st_ino)) return;
    struct iovec parts[8];
    int count = 0;
    va_list others;
    va_start(others, first);
    for (const char *part = first; part; part = va_arg(others, const char *))
        parts[count++] = (struct iovec){(void *)part, strlen(part)};
    va_end(others);
    parts[count++] = (struct iovec){"\n", 1};
    if (writev(STDERR_FILENO, parts, count) < 0) return;
}

void warn_once(const struct call *call, const char *why) {
    static _Atomic pid_t warned;
    if (atomic_exchange(&warned, getpid()) != getpid())
        say("ozaki: warning: ", call->symbol->name, " was left to its own library: ", why, ". Other calls may be too.",
            NULL);
}
