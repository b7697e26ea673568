// Holding launches, and following them to their end. Work that the driver has cannot be taken
// back, so an event marks each launch, and one that must give way keeps few of them unfinished.
#include "gate.h"

#include <sched.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#define POLL_NS (100 * US)
#define SPIN_NS (2 * MS)     // a sleep would leave the card idle between short kernels
#define STAMP_NS (50 * MS)   // a process that is stopped holds others back no longer than this
#define LINGER_NS (300 * US)  // bridges the gaps between one request's launches
// A kernel may be waiting for a later one, which must then not wait for it.
#define STUCK_NS SECOND

enum { MARKS = 64, LOOK_AHEAD = 4 };

struct mark {
    void *event, *context;
};

static struct queue {
    struct mark marks[MARKS];  // the unfinished ones first, oldest first; then events to reuse
    int unfinished;
    int64_t charged_ns, progress_ns;
} queues[CARDS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static sem_t work;
static bool watching, exiting;

static void retire(struct queue *queue, bool on_own_thread, int64_t now) {
    // In the default mode, a query would spoil a graph that any thread is capturing.
    int mode = CAPTURE_RELAXED;
    REAL(cuThreadExchangeStreamCaptureMode, &mode);
    for (int at = 0; at < least(queue->unfinished, LOOK_AHEAD);) {
        struct mark mark = queue->marks[at];
        if (on_own_thread) REAL(cuCtxSetCurrent, mark.context);
        if (REAL(cuEventQuery, mark.event) == NOT_READY) {
            at++;
            continue;
        }
        memmove(&queue->marks[at], &queue->marks[at + 1], (--queue->unfinished - at) * sizeof mark);
        queue->marks[queue->unfinished] = mark;
        queue->progress_ns = now;
    }
    REAL(cuThreadExchangeStreamCaptureMode, &mode);
}

// Charge the time since the last look, and tell the others whether there is still work.
static void follow(int device, bool on_own_thread) {
    struct queue *queue = &queues[device];
    struct place place;
    if (!queue->unfinished || exiting) return;
    int64_t now = now_ns();
    retire(queue, on_own_thread, now);
    if (find_place(device, &place)) {
        charge(&place, queue->charged_ns, now);
        place.seat->running_until_ns = queue->unfinished ? now + STAMP_NS : 0;
        place.seat->wanting_until_ns = now + (queue->unfinished ? STAMP_NS : LINGER_NS);
    }
    queue->charged_ns = now;
}

static void *watch(void *unused) {
    prctl(PR_SET_TIMERSLACK, 5 * US);
    for (;;) {
        sem_wait(&work);
        for (bool busy = true; busy;) {
            sleep_ns(POLL_NS);
            pthread_mutex_lock(&lock);
            busy = false;
            for (int device = 0; device < CARDS; device++) {
                follow(device, true);
                busy |= queues[device].unfinished && !exiting;
            }
            watching = busy;
            pthread_mutex_unlock(&lock);
        }
    }
    return unused;
}

// The driver takes itself apart at exit, and must not be asked anything then.
static void stop_watching(void) {
    if (!is_parent()) return;
    pthread_mutex_lock(&lock);
    exiting = true;
    pthread_mutex_unlock(&lock);
}

static void start_watching(void) {
    sem_init(&work, 0, 0);
    atexit(stop_watching);
    start_thread(watch);
}

static bool is_gated(int device, struct place *place) {
    return find_place(device, place) && place->terms->gated && is_leased(place);
}

bool is_capturing(void *stream) {
    int status;
    return REAL(cuStreamIsCapturing, stream, &status) != SUCCESS || status;
}

static bool is_too_far_ahead(int device, int64_t depth) {
    struct queue *queue = &queues[device];
    if (!depth) return false;
    pthread_mutex_lock(&lock);
    if (queue->unfinished >= depth) follow(device, false);
    bool ahead = queue->unfinished >= depth && now_ns() - queue->progress_ns < STUCK_NS;
    if (!ahead) queue->progress_ns = now_ns();  // so that only one more goes while it is stuck
    pthread_mutex_unlock(&lock);
    return ahead;
}

int wait_for_turn(void *stream) {
    struct place place;
    ring();
    int device = current_device();
    if (!find_place(device, &place)) return -1;
    int64_t began_ns = place.seat->launched_ns = now_ns();
    if (!is_gated(device, &place) || is_capturing(stream)) return -1;
    for (int64_t now = began_ns; now - began_ns < LONGEST_HOLD_NS; now = now_ns()) {
        bool ahead = is_too_far_ahead(device, place.terms->depth);
        enum verdict verdict = judge(&place, now);
        if (verdict != CAPPED) place.seat->wanting_until_ns = now + STAMP_NS;
        if (verdict == GO && !ahead) break;
        if (verdict == GO && now - began_ns < SPIN_NS)
            sched_yield();
        else
            sleep_ns(POLL_NS / 2);
        if (place.seat->running_until_ns < now) place.seat->waited_ns += now_ns() - now;
        if (!is_gated(device, &place)) return -1;
    }
    return device;
}

static bool record(struct mark *mark, void *stream) {
    void *context = NULL;
    REAL(cuCtxGetCurrent, &context);
    if (mark->event && mark->context != context) {
        REAL(cuEventDestroy_v2, mark->event);
        mark->event = NULL;
    }
    mark->context = context;
    if (!mark->event && REAL(cuEventCreate, &mark->event, EVENT_WITHOUT_TIMING) != SUCCESS)
        return false;
    return REAL(cuEventRecord, mark->event, stream) == SUCCESS;
}

void mark(int device, void *stream) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct place place;
    if (!find_place(device, &place)) return;
    struct queue *queue = &queues[device];
    pthread_once(&once, start_watching);
    pthread_mutex_lock(&lock);
    int64_t now = now_ns();
    if (!queue->unfinished) queue->charged_ns = queue->progress_ns = now;
    if (queue->unfinished == MARKS) queue->unfinished--;  // the newest mark moves on
    if (record(&queue->marks[queue->unfinished], stream)) {
        queue->unfinished++;
        place.seat->running_until_ns = place.seat->wanting_until_ns = now + STAMP_NS;
        if (!watching) sem_post(&work);
        watching = true;
    }
    pthread_mutex_unlock(&lock);
}

// Before a context ends, since its events end with it.
void drop_marks(void) {
    if (!is_parent()) return;
    pthread_mutex_lock(&lock);
    for (struct queue *queue = queues; queue < queues + CARDS; queue++) {
        for (struct mark *mark = queue->marks; mark < queue->marks + MARKS; mark++)
            if (mark->event) REAL(cuEventDestroy_v2, mark->event);
        *queue = (struct queue){0};
    }
    pthread_mutex_unlock(&lock);
}
