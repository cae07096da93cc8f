/* An attachment's arrays that lie in pages. To its client such an array is whole: where it has no
 * page yet, it holds what the model's does. */
#ifndef UOPD_PAGES_H
#define UOPD_PAGES_H

#include "daemon/exec/stream.h"
#include "daemon/store/attachment.h"

/* Sees that it has at least `count`, which are filled, and listed in the table at that address. */
enum progress pages_grow(struct stream *stream, struct attachment *attachment, uint32_t count,
                         uint64_t table, struct error *error);

/* Some bytes of a paged part, and at most WIRE_MAX_DATA. */
struct paged_view {
    struct attachment *attachment;
    const struct model_part *part;
    uint64_t offset;
    uint32_t size;
};

/* How many positions need pages if the view is to hold `data`. Zeros over zeros need none. */
uint64_t pages_reach_of_write(const struct paged_view *view, const char *data);

/* As stream_read and stream_write. The second comes after the pages have grown. */
bool pages_read(struct stream *stream, const struct paged_view *view, struct ticket ticket);
bool pages_write(struct stream *stream, const struct paged_view *view, const char *data,
                 struct ticket ticket);

#endif
