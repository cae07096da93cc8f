#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "protocol/base/files.h"
#include "protocol/format/safetensors.h"
#include "tests/protocol/expect.h"

static char folder[] = "/tmp/uopd-weights-XXXXXX";
static const struct uopd_port wide = {"wide", "f32", 8, false, 1, {2}, 0, 0};
static const struct uopd_port narrow = {"narrow", "e4m3", 3, false, 2, {1, 3}, 0, 0};

static void enter_folder(void) {
    cr_assert_eq(chdir(mkdtemp(folder)), 0);
}

/* This also shows that no draft was left behind. */
static void leave_folder(void) {
    unlink("file");
    unlink("other");
    cr_expect_eq(rmdir(folder), 0);
}

static void write_file(const struct bytes *content, size_t size) {
    struct draft draft;
    assert_success(draft_open(&draft, "file", &error) &&
                   draft_write(&draft, content->data, size, &error) && draft_sync(&draft, &error) &&
                   draft_commit(&draft, &error));
    draft_close(&draft);
}

static void write_sample(size_t missing) {
    struct bytes content = {0};
    json_t *metadata = json_pack("{ss}", "key", "value");
    safetensors_begin((const struct uopd_port *[]){&wide, &narrow}, 2, metadata, &content);
    json_decref(metadata);
    cr_expect_eq(content.size % 8, 0);
    expect_text(content.data + 8, "\"F8_E4M3\"");
    bytes_print(&content, "12345678abc");
    write_file(&content, content.size - missing);
    bytes_free(&content);
}

static bool read_tensor(const char *path, struct uopd_port wanted, char *data,
                        struct error *error) {
    struct safetensors file;
    uint64_t start;
    bool ok = safetensors_open(&file, path, error) &&
              safetensors_find(&file, &wanted, &start, error) &&
              safetensors_read(&file, start, data, wanted.size, error);
    safetensors_close(&file);
    return ok;
}

TestSuite(safetensors, .init = enter_folder, .fini = leave_folder);

Test(safetensors, what_is_written_is_read) {
    char data[9] = {0};
    write_sample(0);
    assert_success(read_tensor("file", narrow, data, &error));
    cr_expect_str_eq(data, "abc");
}

Test(safetensors, a_tensor_must_be_the_one_expected) {
    char data[9];
    write_sample(0);
    struct uopd_port other = wide;
    other.dtype = "i32";
    expect_refusal(read_tensor("file", other, data, &error), "expected i32 [2], found f32 [2]");
    other.name = "absent";
    expect_refusal(read_tensor("file", other, data, &error), "tensor \"absent\": it is missing");
}

Test(safetensors, a_short_file_is_refused) {
    char data[9];
    write_sample(1);
    expect_refusal(read_tensor("file", narrow, data, &error), "cut short");
    write_sample(40);
    expect_refusal(read_tensor("file", wide, data, &error), "header: it is cut short");
}

Test(safetensors, offsets_are_not_trusted) {
    static const char *const cases[][2] = {{"[0,4]", "data_offsets span 4"},
                                           {"[-8,0]", "at least 0"},
                                           {"[8,0]", "at least 8"},
                                           {"[9223372036854775799,9223372036854775807]", "short"},
                                           {"7", "missing"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct bytes content = {0};
        bytes_append(&content, &(uint64_t){128}, 8);
        bytes_print(&content,
                    "{\"wide\":{\"dtype\":\"F32\",\"shape\":[2],\"data_offsets\":%s}}%128s",
                    cases[i][0], "");
        write_file(&content, content.size);
        expect_refusal(read_tensor("file", wide, (char[8]){0}, &error), cases[i][1]);
        bytes_free(&content);
    }
}

Test(safetensors, only_a_regular_file_is_opened) {
    char data[9];
    write_sample(0);
    cr_assert_eq(symlink("file", "other"), 0);
    expect_refusal(read_tensor("other", wide, data, &error), "symbolic link");
    cr_assert(unlink("other") == 0 && mkfifo("other", 0600) == 0);
    expect_refusal(read_tensor("other", wide, data, &error), "not a regular file");
    expect_refusal(read_tensor("..", wide, data, &error), "not a regular file");
}

Test(safetensors, an_abandoned_draft_leaves_the_old_file) {
    char data[9];
    struct draft draft;
    write_sample(0);
    assert_success(draft_open(&draft, "file", &error) && draft_write(&draft, "new", 3, &error));
    draft_close(&draft);
    assert_success(read_tensor("file", wide, data, &error));
}
