/* A device, and the small driver behind it. The worker does all copies and fills, so a driver only
 * allocates, loads code and launches.
 *
 * Calls marked "slow" belong on a helper thread. Those marked "parked" would wait for the worker to
 * leave, so they are made only while nothing is launched. */
#ifndef UOPD_DEVICE_H
#define UOPD_DEVICE_H

#include "device/compile/toolchain.h"
#include "device/drivers/figures.h"
#include "device/kernel/abi.h"
#include "device/translate/target.h"

struct device {
    const struct driver *driver;
    void *state; /* the driver's */
    struct uopd_device info;
    struct platform platform;
    struct target target;
    struct figures figures;
    uint32_t workgroups; /* in a launch: `info.workgroups` places, and perhaps the dispatcher */
    uint32_t roll_call_ns, idle_ns;
    _Atomic uint32_t missed_launch; /* the latest that a CPU's thread came too late to join */
    void (*wake)(void *context);    /* a CPU calls this, from any thread, when it has news */
    void *context;
};

struct module {
    void *handle, *function;
    size_t size; /* of the CPU's, in memory */
};

struct native_shape {
    uint32_t workgroups, threads, local_bytes;
};

/* What came of opening a device, and what "auto" does about it. */
enum presence {
    DEVICE_READY,
    DEVICE_ABSENT,      /* it tries the next driver */
    DEVICE_INCOMPLETE,  /* a card without its library, or the reverse: the CPU serves, and says why
                         */
    DEVICE_UNSUPPORTED, /* a card that cannot be used: it takes another vendor's, or fails */
    DEVICE_BROKEN,      /* it fails */
};
enum activity { LAUNCH_RUNNING, LAUNCH_ENDED, LAUNCH_FAILED };

struct driver {
    const char *name;
    const struct toolchain *toolchain;

    /* `card` is what follows the colon in the device's name, or "". */
    enum presence (*open)(struct device *device, const char *card, struct error *error);
    void (*close)(struct device *device);

    /* Slow. `host` is NULL for device memory; otherwise the memory is the host's, seen by both. */
    bool (*allocate)(struct device *device, uint64_t size, void **host, uint64_t *address,
                     struct error *error);
    void (*release)(struct device *device, uint64_t size, void *host,
                    uint64_t address); /* parked */
    /* Slow, and parked. NULL if new memory holds zeros already. */
    bool (*clear)(struct device *device, uint64_t address, uint64_t size, struct error *error);

    /* Slow, and on a GPU parked. */
    bool (*load)(struct device *device, const struct bytes *image, const char *function,
                 struct module *module, struct error *error);
    void (*unload)(struct device *device, struct module *module);

    /* One launch runs at a time. A CPU has its worker built in, and launches nothing else. */
    bool (*launch)(struct device *device, const struct module *module, struct native_shape shape,
                   void *argument, struct error *error);
    enum activity (*poll)(struct device *device, struct error *error);
};

/* In the order that "auto" tries them. */
#define DRIVERS(X) X(cuda) X(hip) X(cpu)
#define DECLARE_DRIVER(name) extern const struct driver name##_driver;
DRIVERS(DECLARE_DRIVER)

const struct driver *driver_named(const char *name, size_t length);

/* Opens "auto", or a driver's name with an optional ":CARD". With `workgroups` not 0, it uses no
 * more than that. With no card named, it takes the first that the worker runs on, and a processor's
 * own graphics last. "auto" takes the CPU only where no GPU has been set up. */
bool device_open(struct device *device, const char *name, uint32_t workgroups, struct error *error);
void device_close(struct device *device);

/* The shape of the worker's launch, for a generation whose programs take up to `local_bytes`. */
struct native_shape worker_shape(const struct device *device, uint32_t local_bytes);

#endif
