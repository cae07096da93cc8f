#include "protocol/format/document.h"
#include "tests/protocol/expect.h"

/* With ' for ", and in an order in which everything is used before it is defined. */
static const char sample[] =
    "{'calls': [{'program': 'p', 'views': [['w', 4, 8]], 'scalars': ['n']},\n"
    "           {'copy': 'x', 'to': 'tmp'}],\n"
    " 'outputs': [{'name': 'x', 'dtype': 'f32', 'shape': [], 'view': ['w', 0, 4]}],\n"
    " 'inputs': [{'name': 'x', 'dtype': 'u8', 'shape': [2, 3]}, {'name': 'n', 'least': 1, 'most': "
    "5}],\n"
    " 'programs': {'p': ['%0 = buffer f32 2', '%1 = scalar i32 1 5']},\n"
    " 'buffers': [{'name': 'w', 'kind': 'stored', 'dtype': 'f32', 'shape': [3]},\n"
    "             {'name': 'tmp', 'kind': 'scratch', 'dtype': 'i8', 'shape': [6]}],\n"
    " 'weights': 'w.safetensors', 'uopd_batch': 1}";

/* Parses the sample with the first `old` replaced, and keeps the file only if `kept` is given. */
static bool parse(const char *old, const char *new, struct batch_file *kept, struct error *error) {
    const char *place = strstr(sample, old);
    cr_assert_not_null(place, "%s", old);
    struct bytes text = {0};
    bytes_print(&text, "%.*s%s%s", (int)(place - sample), sample, new, place + strlen(old));
    for (char *quote = text.data; (quote = strchr(quote, '\''));) *quote = '"';
    struct batch_file file;
    bool ok = batch_file_parse(TEXT(text.data), kept ? kept : &file, error);
    if (!kept) batch_file_free(&file);
    bytes_free(&text);
    return ok;
}

Test(batch_file, names_become_views_and_variables) {
    struct batch_file file;
    assert_success(parse("", "", &file, &error));
    cr_expect(file.listed_buffer_count == 2 && file.buffer_count == 3);
    cr_expect_str_eq(port_describe(&file.entries->inputs.ports[0]).text, "u8 [2, 3]");
    cr_expect_str_eq(port_describe(&file.entries->inputs.ports[1]).text, "integer from 1 to 5");
    struct uopd_view views[] = {{1, 0, 4, 8}, {2, 0, 0, 6}, {3, 0, 0, 6}};
    cr_assert_eq(file.entries->views.size, sizeof views);
    cr_expect_arr_eq(file.entries->views.data, views, sizeof views);
    cr_expect_eq(((struct uopd_scalar *)file.entries->scalars.data)->variable, 1);
    cr_expect_eq(batch_file_size_of(&file, BUFFER_STORED), 12);
    batch_file_free(&file);
}

Test(batch_file, an_editors_habits_change_nothing) {
    assert_success(parse("{", "\xef\xbb\xbf{", NULL, &error));
    assert_success(parse("\n", "\r\n", NULL, &error));
    assert_success(parse("[2, 3]", "[2.0, 3e0]", NULL, &error));
    assert_success(parse("'kind'", "'comment': 'why', 'kind'", NULL, &error));
}

Test(batch_file, a_mistake_is_named_with_its_place) {
    static const char *const cases[][3] = {
        {"1}", "4, 'future': 0}", "has version 4, and this uopd reads up to 3"},
        {"'uopd_batch'", "'other'", "not a batch file"},
        {"_batch': 1}", "_batch': 1", "line 8, column 44: the JSON is cut short"},
        {"{", "\xff\xfe{", "UTF-16"},
        {"'least': 1", "'least': 1, 'least': 2", "duplicate"},
        {"'view'", "'veiw'", "outputs[0]: unknown key \"veiw\""},
        {"'u8'", "'uint8'", "inputs[0]: dtype: \"uint8\" is none of bool i8"},
        {"[2, 3]", "[2, -3]", "inputs[0]: shape[1]: expected at least 0, found -3"},
        {"[2, 3]", "[2, 3.5]", "expected a whole number, found 3.5"},
        {"[2, 3]", "[4294967296, 4294967296]", "at most 16 TiB"},
        {"[2, 3]", "[1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1]", "at most 16 axes"},
        {"[2, 3]", "6", "shape: expected an array, found 6"},
        {"'most': 5", "'most': 0", "inputs[1]: most: expected at least 1"},
        {"'name': 'n'", "'name': 'x'", "another input called \"x\""},
        {"'name': 'n'", "'name': '\\u001b'", "printable"},
        {"'stored'", "'weight'", "buffers[0]: kind"},
        {"4, 8]", "8, 8]", "calls[0]: views[0]: 8 bytes at offset 8 lie outside \"w\" (12 bytes)"},
        {"4, 8]", "9223372036854775807, 9223372036854775807]", "lie outside"},
        {"4, 8]", "4]", "[name, offset, size]"},
        {"0, 4]", "0, 8]", "outputs[0]: view: it has 8 bytes, but f32 [] takes 4"},
        {"['w', 0", "['tmp', 0", "scratch does not outlast a run"},
        {"['n']", "['x']", "scalars[0]: there is no integer input \"x\""},
        {"['n']", "[]", "p takes 1 views and 1 scalars, but is given 1 and 0"},
        {"'program': 'p'", "'program': 'q'", "there is no program \"q\""},
        {", 'to': 'tmp'", "", "calls[1]: to: it is missing"},
        {"scalar i32", "scalar i33", "programs: p: line 2: expected a dtype"},
        {"{'p'", "{'p q'", "not a name"},
        {"w.safetensors", "../w.safetensors", "same folder"},
        {"w.safetensors", "/w.safetensors", "same folder"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_refusal(parse(cases[i][0], cases[i][1], NULL, &error), cases[i][2]);
}

Test(batch_file, no_damaged_byte_is_a_crash) {
    size_t refused = 0;
    for (const char *rest = sample; *rest; rest++) {
        struct error error;
        refused += !parse(rest, rest + 1, NULL, &error);
        refused += !parse(rest, "", NULL, &error);
    }
    cr_expect_gt(refused, strlen(sample));
}
