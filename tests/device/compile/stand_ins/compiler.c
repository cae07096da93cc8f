/* A stand-in for NVRTC or nvJitLink. Built with MAJOR and MINOR, CARDS as a list such as 75,90, and
 * FAULTY if it is to crash as it is opened. It compiles anything to its own version. */
#include <stdio.h>
#include <stdlib.h>

static const int cards[] = {CARDS};

#ifdef FAULTY
__attribute__((constructor)) static void crash(void) {
    abort();
}
#endif

int nvrtcVersion(int *major, int *minor) {
    return *major = MAJOR, *minor = MINOR, 0;
}

#if MAJOR * 100 + MINOR >= 1203
int nvJitLinkVersion(int *major, int *minor) {
    return nvrtcVersion(major, minor);
}
#endif

int nvrtcGetNumSupportedArchs(int *count) {
    return *count = sizeof cards / sizeof *cards, 0;
}

int nvrtcGetSupportedArchs(int *list) {
    for (size_t i = 0; i < sizeof cards / sizeof *cards; i++) list[i] = cards[i];
    return 0;
}

int nvrtcGetCUBINSize(void *program, size_t *size) {
    (void)program;
    return *size = (size_t)snprintf(NULL, 0, "made by %d.%d", MAJOR, MINOR), 0;
}

int nvrtcGetCUBIN(void *program, char *code) {
    (void)program;
    return sprintf(code, "made by %d.%d", MAJOR, MINOR), 0;
}

/* The test has the linker give this the name of every other call. */
int succeed(void) {
    return 0;
}
