// Following launches to their end. An event after each would slow a service down, so a thread
// marks a stream only once its launches pause, and then asks until the mark is passed.
#include "gate.h"

#include <semaphore.h>
#include <stdlib.h>

enum { STREAMS = 64 };

struct stream {
    void *context, *handle, *event;
    pthread_t thread;  // for a per-thread stream, which all know by one handle
    enum { FINISHED, UNMARKED, MARKED } state;
};

static struct card {
    struct stream streams[STREAMS];
    _Atomic int unfinished;
} cards[CARDS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static sem_t work;
static bool exiting;

#define EACH_STREAM(stream, card) \
    for (struct stream *stream = (card)->streams; stream < (card)->streams + STREAMS; stream++)

static void finish(struct card *card, struct stream *stream) {
    card->unfinished -= stream->state != FINISHED;
    stream->state = FINISHED;
}

// In the stream's context.
static void mark(struct card *card, struct stream *stream) {
    stream->state = MARKED;
    if (!stream->event) REAL(cuEventCreate, &stream->event, EVENT_WITHOUT_TIMING);
    if (!stream->event || is_capturing(stream->handle) ||
        REAL(cuEventRecord, stream->event, stream->handle) != SUCCESS)
        finish(card, stream);
}

static void look_at(struct card *card) {
    pthread_mutex_lock(&lock);
    EACH_STREAM(stream, card) {
        if (stream->state == FINISHED) continue;
        REAL(cuCtxSetCurrent, stream->context);
        if (stream->state == UNMARKED) mark(card, stream);
        if (stream->state == MARKED && REAL(cuEventQuery, stream->event) != NOT_READY)
            finish(card, stream);
    }
    pthread_mutex_unlock(&lock);
}

static void *follow(void *unused) {
    relax_capture();
    for (;;) {
        sem_wait(&work);
        int64_t began_ns = now_ns();
        for (bool busy = true; busy;) {
            // The longer the work has lasted, the less it matters when exactly it ends.
            sleep_ns(within((now_ns() - began_ns) / 128, 40 * US, 500 * US));
            busy = false;
            for (int device = 0; device < CARDS; device++) {
                if (!cards[device].unfinished) continue;
                if (!is_launching(device)) look_at(&cards[device]);
                if (cards[device].unfinished)
                    busy = true;
                else
                    steer(device);
            }
        }
    }
    return unused;
}

// The driver takes itself apart at exit, and must not be asked anything then.
static void stop_following(void) {
    if (!is_parent()) return;
    pthread_mutex_lock(&lock);
    exiting = true;
    for (struct card *card = cards; card < cards + CARDS; card++)
        EACH_STREAM(stream, card) finish(card, stream);
    pthread_mutex_unlock(&lock);
}

static void start_following(void) {
    sem_init(&work, 0, 0);
    atexit(stop_following);
    start_thread(follow);
}

// NULL if all are in use, and then the others' work stands for its own.
static struct stream *find(struct card *card, void *context, void *handle) {
    struct stream *spare = NULL;
    pthread_t thread = handle == PER_THREAD_STREAM ? pthread_self() : 0;
    EACH_STREAM(stream, card) {
        if (stream->context == context && stream->handle == handle && stream->thread == thread)
            return stream;
        bool fits = stream->state == FINISHED && (!stream->event || stream->context == context);
        if (fits && !spare) spare = stream;
    }
    if (spare) *spare = (struct stream){context, handle, spare->event, thread, FINISHED};
    return spare;
}

void follow_launch(int device, void *handle) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct card *card = &cards[device];
    void *context = current_context();
    pthread_once(&once, start_following);
    pthread_mutex_lock(&lock);
    struct stream *stream = exiting ? NULL : find(card, context, handle);
    if (stream) {
        if (stream->state == FINISHED && !card->unfinished++) sem_post(&work);
        stream->state = UNMARKED;
        if (stream->thread) mark(card, stream);  // no other thread can
    }
    pthread_mutex_unlock(&lock);
}

bool has_unfinished(int device) { return cards[device].unfinished; }

// Before a stream ends or is captured, since it cannot be marked afterwards.
static void mark_all(void) {
    if (!is_parent()) return;
    void *before = current_context();
    pthread_mutex_lock(&lock);
    for (struct card *card = cards; card < cards + CARDS; card++)
        EACH_STREAM(stream, card) {
            if (stream->state != UNMARKED) continue;
            REAL(cuCtxSetCurrent, stream->context);
            mark(card, stream);
        }
    pthread_mutex_unlock(&lock);
    if (current_context() != before) REAL(cuCtxSetCurrent, before);
}

#define AFTER_MARKING(name, parameters, ...) \
    CUresult name parameters {               \
        ring();                              \
        mark_all();                          \
        return REAL(name, __VA_ARGS__);      \
    }
#define BOTH_FORMS(name, ...) AFTER_MARKING(name, __VA_ARGS__) AFTER_MARKING(name##_ptsz, __VA_ARGS__)

AFTER_MARKING(cuStreamDestroy, (void *stream), stream)
AFTER_MARKING(cuStreamDestroy_v2, (void *stream), stream)
BOTH_FORMS(cuStreamBeginCapture, (void *stream), stream)
BOTH_FORMS(cuStreamBeginCapture_v2, (void *stream, int mode), stream, mode)
BOTH_FORMS(cuStreamBeginCaptureToGraph,
           (void *stream, void *graph, void *after, void *edges, size_t count, int mode),
           stream, graph, after, edges, count, mode)

// Before a context ends, since its events end with it.
void drop_marks(void) {
    if (!is_parent()) return;
    pthread_mutex_lock(&lock);
    for (struct card *card = cards; card < cards + CARDS; card++)
        EACH_STREAM(stream, card) {
            finish(card, stream);
            if (stream->event) REAL(cuEventDestroy_v2, stream->event);
            *stream = (struct stream){0};
        }
    pthread_mutex_unlock(&lock);
}
