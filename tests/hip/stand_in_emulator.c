/* The emulator's parts in C: the stand-in's end of its socket, and its inner loop. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "tests/hip/stand_in.h"

/* A request is one packet: a line of text, then the kernel's argument, with the arena attached. */
bool run_in_emulator(const struct job *job, const char *socket_path) {
    char line[512], answer = 0;
    int length =
        snprintf(line, sizeof line, "%lu %u %u %u %d %s %s\n", ARENA_ADDRESS, job->workgroups,
                 job->threads, job->local_bytes, job->counter_kilohertz, job->function, job->image);
    struct iovec parts[] = {{line, (size_t)length}, {(void *)&job->argument, sizeof job->argument}};
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(int))];
    } control = {
        {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &job->arena, sizeof(int));
    struct msghdr message = {.msg_iov = parts,
                             .msg_iovlen = 2,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", socket_path);
    int emulator = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    bool ok = connect(emulator, (struct sockaddr *)&address, sizeof address) == 0 &&
              sendmsg(emulator, &message, MSG_NOSIGNAL) > 0 &&
              TEMP_FAILURE_RETRY(read(emulator, &answer, 1)) == 1;
    close(emulator);
    return ok;
}

/* tinygrad compiles each instruction to a function of some of a wave's buffers. */
enum { BUFFERS = 6, PROGRAM_COUNTER = 256 };
struct step {
    void (*function)(u64, u64, u64, u64, u64, u64);
    u8 buffers[BUFFERS];
    u16 skip; /* without a function: the size of an instruction that does nothing here */
};

/* Runs a wave for up to `budget` instructions, or to one that has no step. There is room for a step
 * for each word of `code`. Returns the budget left, or -1 if the wave has jumped out of the code.
 */
__attribute__((visibility("default"))) long run_wave(const struct step *steps, u64 code, u64 size,
                                                     const u64 *buffers, long budget);
long run_wave(const struct step *steps, u64 code, u64 size, const u64 *buffers, long budget) {
    for (u64 *counter = (u64 *)((u32 *)buffers[0] + PROGRAM_COUNTER); budget; budget--) {
        if (*counter - code >= size) return -1;
        const struct step *step = &steps[(*counter - code) / 4];
        const u8 *at = step->buffers;
        if (step->function)
            step->function(buffers[at[0]], buffers[at[1]], buffers[at[2]], buffers[at[3]],
                           buffers[at[4]], buffers[at[5]]);
        else if (step->skip)
            *counter += step->skip;
        else
            break;
    }
    return budget;
}
