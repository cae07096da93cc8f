/* Emulated wave ops. The layouts are stated here a second time, as tinygrad's emulator
 * (runtime/ops_python.py) has them: by where each element of a matrix is held. */
#include <stdlib.h>

#include "protocol/wire/program.h"
#include "tests/daemon/calls.h"

enum { THREADS = 128, MOST_LANES = 16 };

struct holder {
    unsigned thread, lane;
};

/* Element `k` of a row of A, or of a column of B. */
static struct holder factor_at(enum layout layout, bool of_a, unsigned line, unsigned k) {
    unsigned quad = line % 8 * 4, half = line / 8, halves = of_a ? 2 : 1;
    switch (layout) {
    case LAYOUT_NV_K8:
    case LAYOUT_NV_K16:
        return (struct holder){quad + k / 2 % 4, k % 2 + 2 * (half + k / 8 * halves)};
    case LAYOUT_NV_TF32: return (struct holder){quad + k % 4, half + k / 4 * halves};
    case LAYOUT_NV_K32:
        return (struct holder){quad + k / 4 % 4, k % 4 + 4 * (half + k / 16 * halves)};
    case LAYOUT_RDNA3: return (struct holder){line, k};
    case LAYOUT_RDNA4: return (struct holder){line + k / 4 % 2 * 16, k % 4 + k / 8 * 4};
    case LAYOUT_CDNA_K16: return (struct holder){line + k / 4 * 16, k % 4};
    case LAYOUT_CDNA_K32: return (struct holder){line + k / 8 * 16, k % 8};
    default: cr_assert_fail("layout %d has no reference", layout); abort();
    }
}

struct cell {
    unsigned row, column;
};

static struct cell result_of(enum layout layout, unsigned thread, unsigned lane) {
    if (layout <= LAYOUT_NV_K32)
        return (struct cell){thread / 4 + lane / 2 * 8, thread % 4 * 2 + lane % 2};
    if (layout == LAYOUT_RDNA3) return (struct cell){thread / 16 + lane * 2, thread % 16};
    return (struct cell){thread / 16 * layout_info[layout].lanes[2] + lane, thread % 16};
}

static const unsigned depths[LAYOUT_COUNT] = {16, 8, 8, 32, 16, 16, 16, 32};

/* Buffers 0 to 2 hold each thread's lanes of A, B and C, as i32. The result replaces C. */
static struct bytes wmma_text(enum layout layout, const char *in, const char *out) {
    const unsigned *lanes = layout_info[layout].lanes;
    struct bytes text = {0};
    bytes_print(&text, "%%3 = thread i32 1 %d\n%%4 = thread i32 0 4\n%%5 = const i32 4\n",
                THREADS / 4);
    bytes_print(&text,
                "%%6 = mul i32 %%3 %%5\n%%7 = add i32 %%6 %%4\n%%8 = const i32 %d\n"
                "%%9 = mul i32 %%7 %%8\n",
                MOST_LANES);
    for (unsigned side = 0; side < 3; side++) {
        const char *dtype = side < 2 ? in : out;
        unsigned first = 100 * (side + 1);
        bytes_print(&text, "%%%u = buffer i32 %d\n", side, THREADS * MOST_LANES);
        for (unsigned at = first; at < first + lanes[side]; at++)
            bytes_print(&text, "%%%u = load i32 %%%u %%9 %u\n%%%u = cast %s %%%u\n", at + 50, side,
                        at - first, at, dtype, at + 50);
        bytes_print(&text, "%%%u = stack %sx%u", 10 + side, dtype, lanes[side]);
        for (unsigned at = first; at < first + lanes[side]; at++) bytes_print(&text, " %%%u", at);
        bytes_print(&text, "\n");
    }
    bytes_print(&text, "%%13 = wmma %sx%u %%10 %%11 %%12 %s\n", out, lanes[2],
                layout_info[layout].name);
    for (unsigned at = 400; at < 400 + lanes[2]; at++)
        bytes_print(&text, "%%%u = lane %s %%13 %u\n%%%u = cast i32 %%%u\nstore %%2 %%9 %%%u %u\n",
                    at, out, at - 400, at + 50, at, at + 50, at - 400);
    return text;
}

static void expect_matmul(uopd_session *session, enum layout layout, const char *in,
                          const char *out) {
    static int32_t held[3][THREADS][MOST_LANES], found[THREADS][MOST_LANES];
    const struct layout_info *info = &layout_info[layout];
    struct uopd_view views[3];
    for (unsigned side = 0; side < 3; side++) {
        for (unsigned i = 0; i < THREADS * MOST_LANES; i++) {
            unsigned thread = i / MOST_LANES, lane = i % MOST_LANES;
            bool repeats = layout == LAYOUT_RDNA3 && side < 2 && thread & 16;
            held[side][thread][lane] =
                repeats ? held[side][thread - 16][lane] : (int32_t)(random() % 13) - 6;
        }
        views[side] = buffer_with(session, held[side], sizeof held[side]);
    }
    struct bytes text = wmma_text(layout, in, out);
    call_text(session, text.data, views, 3);
    bytes_free(&text);
    assert_ok(uopd_read(session, &views[2], found));
    for (unsigned i = 0; i < THREADS * info->lanes[2]; i++) {
        unsigned thread = i % THREADS, lane = i / THREADS, wave = thread - thread % info->threads;
        struct cell cell = result_of(layout, thread - wave, lane);
        int32_t sum = held[2][thread][lane];
        for (unsigned k = 0; k < depths[layout]; k++) {
            struct holder a = factor_at(layout, true, cell.row, k);
            struct holder b = factor_at(layout, false, cell.column, k);
            sum += held[0][wave + a.thread][a.lane] * held[1][wave + b.thread][b.lane];
        }
        if (found[thread][lane] != sum)
            cr_assert_fail("%s, %s to %s: thread %u, lane %u", info->name, in, out, thread, lane);
    }
}

static void multiply_in_every_layout(uopd_session *session) {
    static const char *const inputs[LAYOUT_COUNT] = {"f16",  "f16", "f32",  "e4m3",
                                                     "bf16", "f16", "bf16", "e5m2fnuz"};
    for (enum layout layout = 0; layout < LAYOUT_COUNT; layout++)
        expect_matmul(session, layout, inputs[layout], "f32");
    expect_matmul(session, LAYOUT_NV_K16, "f16", "f16");
    expect_matmul(session, LAYOUT_RDNA3, "i8", "i32");
}

Test(emulation, wmma_agrees_with_tinygrad_in_every_layout) {
    on_each_tier(multiply_in_every_layout);
}

static void shuffle_twice(uopd_session *session) {
    uint64_t values[96], found[COUNT_OF(values)];
    for (size_t i = 0; i < COUNT_OF(values); i++) values[i] = i * 0x100000001;
    struct uopd_view view = buffer_with(session, values, sizeof values);
    call_text(session,
              "%0 = buffer u64 96\n%1 = thread i32 0 96\n%2 = load u64 %0 %1\n"
              "%3 = shuffle u64 %2 16\n%4 = shuffle u64 %3 5\nstore %0 %1 %4",
              &view, 1);
    assert_ok(uopd_read(session, &view, found));
    for (size_t i = 0; i < COUNT_OF(values); i++) cr_expect_eq(found[i], values[i ^ 21]);
}

Test(emulation, shuffles_exchange_within_each_wave) {
    on_each_tier(shuffle_twice);
}
