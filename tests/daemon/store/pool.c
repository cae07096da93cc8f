/* The pool, over a driver that hands out addresses with nothing behind them. */
#include "daemon/store/pool.h"
#include "tests/protocol/expect.h"

#define MEBIBYTE (1UL << 20)

static struct {
    uint64_t next_address, held, most;
    unsigned allocations;
} fake = {.next_address = 1UL << 40, .most = UINT64_MAX};

static bool allocate(struct device *device, uint64_t size, void **host, uint64_t *address,
                     struct error *error) {
    (void)device, (void)host;
    if (fake.held + size > fake.most) return fail(error, UOPD_NO_MEMORY, "the driver has no more");
    *address = fake.next_address;
    fake.next_address += ROUND_UP(size, 2 * MEBIBYTE);
    fake.held += size;
    fake.allocations++;
    return true;
}

static void release(struct device *device, uint64_t size, void *host, uint64_t address) {
    (void)device, (void)host, (void)address;
    fake.held -= size;
}

static void ignore_chore(struct resident *resident) {
    (void)resident;
}

static const struct driver driver = {.allocate = allocate, .release = release};
static struct device device = {
    .driver = &driver, .info.memory = 1024 * MEBIBYTE, .target.threads = 1};
static uv_loop_t loop;
static struct resident resident = {.device = &device, .loop = &loop, .on_chore_done = ignore_chore};
static struct pool pool = {.resident = &resident};
static struct growth growth;

static void open_loop(void) {
    cr_assert_eq(uv_loop_init(&loop), 0);
}

TestSuite(pool, .init = open_loop);

static bool take(uint64_t size, struct block *block, struct error *error) {
    enum progress progress;
    while ((progress = pool_take(&pool, size, 0, &growth, block, error)) == BLOCKED)
        uv_run(&loop, UV_RUN_DEFAULT);
    return progress == FINISHED;
}

static void trim(void) {
    pool_trim(&pool, &growth);
    uv_run(&loop, UV_RUN_DEFAULT);
}

Test(pool, gives_aligned_blocks_that_never_overlap_and_all_go_back_to_the_driver) {
    static struct block blocks[64];
    uint64_t sizes[COUNT_OF(blocks)] = {0};
    for (unsigned round = 0; round < 2000; round++) {
        size_t i = (size_t)random() % COUNT_OF(blocks);
        pool_give(&pool, &blocks[i]);
        sizes[i] = (uint64_t)random() % (2UL << random() % 22);
        assert_success(take(sizes[i], &blocks[i], &error));
        bool apart = true;
        for (size_t j = 0; j < COUNT_OF(blocks); j++)
            apart &= i == j || blocks[i].address + sizes[i] <= blocks[j].address ||
                     blocks[j].address + sizes[j] <= blocks[i].address;
        cr_assert(apart && blocks[i].address % 256 == 0);
    }
    for (size_t i = 0; i < COUNT_OF(blocks); i++) pool_give(&pool, &blocks[i]);
    trim();
    cr_expect(fake.held == 0 && pool.reserved == 0 && pool.idle == 0);
}

Test(pool, reuses_a_freed_block_without_the_driver_and_says_that_it_is_not_clean) {
    struct block block;
    assert_success(take(1000, &block, &error));
    struct block first = block;
    pool_give(&pool, &block);
    assert_success(take(1000, &block, &error));
    cr_expect(first.clean && !block.clean && block.address == first.address);
    trim();
    cr_expect(fake.allocations == 1 && fake.held > 0);
}

Test(pool, returns_idle_memory_and_tries_again_before_it_gives_up) {
    struct block first, second;
    fake.most = 100 * MEBIBYTE;
    assert_success(take(60 * MEBIBYTE, &first, &error));
    expect_refusal(take(80 * MEBIBYTE, &second, &error),
                   "out of device memory, with 60 MiB in use");
    pool_give(&pool, &first);
    assert_success(take(80 * MEBIBYTE, &second, &error));
    pool_give(&pool, &second);
}

Test(pool, promises_no_more_than_the_device_has) {
    struct block first, second;
    expect_refusal(take(UINT64_MAX, &first, &error), "MiB were asked for, and it has 1024");
    assert_success(take(600 * MEBIBYTE, &first, &error));
    expect_refusal(take(600 * MEBIBYTE, &second, &error), "600 of its 1024 MiB are in use");
    pool_give(&pool, &first);
}
