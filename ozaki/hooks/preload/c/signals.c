#include "signals.h"

#include <pthread.h>

static struct { struct sigaction handler; atomic_bool held, arrived; } signals[NSIG];

static bool is_fault(int number) {
    return number == SIGSEGV || number == SIGBUS || number == SIGFPE || number == SIGILL || number == SIGABRT ||
           number == SIGTRAP || number == SIGSYS;
}

static void block_all_but(const int *open, size_t count, sigset_t *before) {
    sigset_t blocked;
    sigfillset(&blocked);
    for (int number = 1; number < 32; number++)
        if (is_fault(number)) sigdelset(&blocked, number);
    for (size_t index = 0; index < count; index++) sigdelset(&blocked, open[index]);
    pthread_sigmask(SIG_BLOCK, &blocked, before);
}

void block_signals(sigset_t *before) { block_all_but(NULL, 0, before); }

void block_most_signals(sigset_t *before) {
    static const int OPEN[] = {SIGINT, SIGTERM, SIGQUIT, SIGHUP, SIGTSTP};
    block_all_but(OPEN, LENGTH(OPEN), before);
}

static void note_signal(int number) { signals[number].arrived = true; }

void hold_signals(void) {
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        if (is_fault(number) || sigaction(number, NULL, &action) || action.sa_flags & SA_SIGINFO) continue;
        if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) continue;
        action.sa_handler = note_signal;
        signals[number].held = !sigaction(number, &action, &signals[number].handler);
    }
}

void release_signals(void) {
    for (int number = 1; number < NSIG; number++) {
        if (!signals[number].held) continue;
        sigaction(number, &signals[number].handler, NULL);
        signals[number].held = false;
        if (atomic_exchange(&signals[number].arrived, false)) raise(number);
    }
}

static void after_fork(void) {
    for (int number = 1; number < NSIG; number++) signals[number].arrived = false;
    release_signals();
}

__attribute__((constructor)) static void load(void) { pthread_atfork(NULL, NULL, after_fork); }
