/* Which stream gets a queue next.
 *
 * A run keeps its queue to its end, so a user's share is three quarters of what the others have
 * left. If all of that share is stuck in long runs, a few more of the user's streams get a queue as
 * guests. A guest's run is tentative: it is undone if it keeps another stream waiting. */
#include "daemon/exec/stream.h"
#include "protocol/base/clock.h"

enum { GUESTS_A_USER = 4, MOST_DOUBLINGS = 16 };
#define SLICE (100 * MILLISECOND)

static const struct stream *stream_at(const struct node *node) {
    return CONTAINER_OF(node, const struct stream, node);
}

static bool have_one_user(const struct stream *stream, const struct stream *other) {
    return owner_root(stream->owner) == owner_root(other->owner);
}

/* The queues that are lent, as a stream's user sees them. */
struct loans {
    size_t shares;            /* of all users: those that are not guests' */
    size_t own_share, guests; /* the user's */
    uint64_t latest;          /* when the user last got one of that share */
};

static struct loans count_loans(const struct stream *stream) {
    struct loans loans = {0};
    LIST_EACH (node, &stream->engine->busy) {
        const struct stream *holder = stream_at(node);
        loans.shares += !holder->is_guest;
        if (!have_one_user(holder, stream)) continue;
        loans.guests += holder->is_guest;
        loans.own_share += !holder->is_guest;
        if (!holder->is_guest) loans.latest = MAX(loans.latest, holder->queue->lent_at);
    }
    return loans;
}

/* The last queue is only ever a guest's, so that long runs cannot have them all. */
bool lending_is_within_share(const struct stream *stream) {
    if (stream->engine->busy.count < 3 * CHANNELS / 4) return true;
    struct loans loans = count_loans(stream);
    return loans.shares < CHANNELS - 1 && loans.own_share < 3 * (CHANNELS - loans.shares);
}

static bool may_be_guest(const struct stream *stream) {
    struct loans loans = count_loans(stream);
    return !stream->needs_share && loans.guests < GUESTS_A_USER &&
           stream->engine->now > loans.latest + SLICE;
}

/* Shares come first, in turn. Then comes the guest whose run was undone least often. */
bool lending_is_next(const struct stream *stream) {
    const struct list *waiting = &stream->engine->waiting;
    bool within_share = lending_is_within_share(stream);
    if (stream->engine->busy.count == CHANNELS || !(within_share || may_be_guest(stream)))
        return false;
    const struct stream *guest = NULL;
    LIST_EACH (node, waiting) {
        const struct stream *other = stream_at(node);
        if (lending_is_within_share(other)) return other == stream;
        if (!within_share && (!guest || other->preemptions < guest->preemptions) &&
            may_be_guest(other))
            guest = other;
    }
    return guest == stream;
}

/* A run's slice doubles each time that it is undone, so one that ends at all ends as a guest too.
 */
bool lending_is_wanted_back(const struct stream *guest, uint64_t ns) {
    if (ns < SLICE) return false;
    bool none_is_free = guest->engine->busy.count == CHANNELS;
    LIST_EACH (node, &guest->engine->waiting) {
        const struct stream *other = stream_at(node);
        unsigned doublings = MIN(MIN(guest->preemptions, other->preemptions), MOST_DOUBLINGS);
        if ((none_is_free || have_one_user(guest, other)) && ns >= SLICE << doublings &&
            (!other->needs_share || lending_is_within_share(other)))
            return true;
    }
    return false;
}
