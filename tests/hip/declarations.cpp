// Compiles only if what uopd declares of HIP and hiprtc agrees with AMD's headers.
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__ // overloads
#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>
#include <type_traits>

#include "device/drivers/gpu_calls.h"
#include "device/drivers/hip.h"
#include "device/compile/rtc.h"

// We spell handles as void *, device addresses as integers and enums as int. They pass alike if
// they have the same size, and so does what a pointer points to, where we say what that is.
template <class Ours, class Theirs> constexpr bool alike() {
    if constexpr (std::is_pointer_v<Ours> && !std::is_void_v<std::remove_pointer_t<Ours>>)
        return std::is_pointer_v<Theirs> &&
               sizeof(std::remove_pointer_t<Ours>) == sizeof(std::remove_pointer_t<Theirs>);
    else
        return sizeof(Ours) == sizeof(Theirs) && !std::is_floating_point_v<Theirs>;
}

template <class Ours> struct Signature;
template <class Result, class... Ours> struct Signature<Result (*)(Ours...)> {
    template <class Their, class... Theirs> static constexpr bool fits(Their (*)(Theirs...)) {
        return alike<Result, Their>() && (alike<Ours, Theirs>() && ...);
    }
};

#if HIP_VERSION_MAJOR < 6 // Debian 12's headers; tests have these from tinygrad's bindings
extern "C" hipError_t hipGetDevicePropertiesR0600(hip_properties *, int);
#else
static_assert(offsetof(hipDeviceProp_tR0600, gcnArchName) ==
              offsetof(hip_properties, architecture));
static_assert(long{HIP_WALL_CLOCK_RATE} == long{hipDeviceAttributeWallClockRate});
#endif

#define CHECK(ours, theirs) static_assert(Signature<ours>::fits(theirs), #theirs);
#define CHECK_SHARED(field, cuda, hip, parameters) CHECK(int(*) parameters, hip)
#define CHECK_OWN(field, name, result, parameters) CHECK(result(*) parameters, name)
GPU_CALLS(CHECK_SHARED)
HIP_CALLS(CHECK_OWN)

CHECK(decltype(rtc::version), hiprtcVersion)
CHECK(decltype(rtc::create), hiprtcCreateProgram)
CHECK(decltype(rtc::compile), hiprtcCompileProgram)
CHECK(decltype(rtc::destroy), hiprtcDestroyProgram)
CHECK(decltype(rtc_output::size), hiprtcGetProgramLogSize)
CHECK(decltype(rtc_output::get), hiprtcGetProgramLog)
CHECK(decltype(rtc_output::size), hiprtcGetCodeSize)
CHECK(decltype(rtc_output::get), hiprtcGetCode)

#define SAME(ours, theirs) static_assert(long{ours} == long{theirs}, #theirs)
#define CHECK_ATTRIBUTE(field, cuda, hip, name) SAME(hip, hipDeviceAttribute##name);
GPU_ATTRIBUTES(CHECK_ATTRIBUTE)
SAME(HIP_INVALID_DEVICE, hipErrorInvalidDevice);
SAME(HIP_HOST_MAPPED, hipHostMallocMapped);
SAME(HIP_HOST_COHERENT, hipHostMallocCoherent);
SAME(GPU_OUT_OF_MEMORY, hipErrorOutOfMemory);
SAME(GPU_NO_DEVICE, hipErrorNoDevice);
SAME(GPU_NOT_READY, hipErrorNotReady);
SAME(GPU_STREAM_NON_BLOCKING, hipStreamNonBlocking);
