"""protocol/uopd.h for ctypes. scripts/bindings.py writes this file."""

import ctypes as c
import enum
from typing import Any


class Status(enum.IntEnum):
    OK = 0
    INVALID = 1
    LIMIT = 2
    NO_MEMORY = 3
    FAULT = 4
    CANCELLED = 5
    DEVICE = 6
    DISCONNECTED = 7
    INTERRUPTED = 8


class Share(enum.IntEnum):
    SHARE_AS_BEFORE = 0
    SHARE_WITH_ALL = 1
    SHARE_WITH_NONE = 2


class Device(c.Structure):
    _fields_ = (
        ("name", c.c_char * 64),
        ("driver", c.c_char * 16),
        ("architecture", c.c_char * 16),
        ("workgroups", c.c_uint32),
        ("wave_size", c.c_uint32),
        ("memory", c.c_uint64),
    )


class View(c.Structure):
    _fields_ = (
        ("buffer", c.c_uint32),
        ("input", c.c_uint32),
        ("offset", c.c_uint64),
        ("size", c.c_uint64),
    )


class Scalar(c.Structure):
    _fields_ = (
        ("value", c.c_int64),
        ("variable", c.c_uint64),
    )


class Call(c.Structure):
    _fields_ = (
        ("program", c.c_uint32),
        ("view_count", c.c_uint32),
        ("scalar_count", c.c_uint32),
        ("block_limit", c.c_uint32),
    )


class Batch(c.Structure):
    _fields_ = (
        ("calls", c.POINTER(Call)),
        ("views", c.POINTER(View)),
        ("scalars", c.POINTER(Scalar)),
        ("reserved", c.POINTER(None)),
        ("call_count", c.c_uint32),
        ("view_count", c.c_uint32),
        ("scalar_count", c.c_uint32),
        ("reserved_count", c.c_uint32),
        ("input_count", c.c_uint32),
        ("variable_count", c.c_uint32),
    )


class Arguments(c.Structure):
    _fields_ = (
        ("inputs", c.POINTER(View)),
        ("variables", c.POINTER(c.c_int64)),
        ("input_count", c.c_uint32),
        ("variable_count", c.c_uint32),
    )


class Port(c.Structure):
    _fields_ = (
        ("name", c.c_char_p),
        ("dtype", c.c_char_p),
        ("size", c.c_uint64),
        ("is_integer", c.c_uint32),
        ("rank", c.c_uint32),
        ("shape", c.c_uint64 * 16),
        ("least", c.c_int64),
        ("most", c.c_int64),
    )


class ModelInfo(c.Structure):
    _fields_ = (
        ("inputs", c.POINTER(Port)),
        ("outputs", c.POINTER(Port)),
        ("input_count", c.c_uint32),
        ("output_count", c.c_uint32),
        ("warning", c.c_char_p),
        ("entry", c.c_char_p),
        ("entries", c.POINTER(c.c_char_p)),
        ("state", c.POINTER(Port)),
        ("entry_count", c.c_uint32),
        ("state_count", c.c_uint32),
        ("pads", c.c_uint32),
        ("keeps_state", c.c_uint32),
    )


class PublishOptions(c.Structure):
    _fields_ = (
        ("share", c.c_uint32),
        ("transient", c.c_uint32),
        ("together", c.c_char_p),
    )


class Feed(c.Structure):
    _fields_ = (
        ("input", c.c_uint32),
        ("output", c.c_uint32),
    )


class Advance(c.Structure):
    _fields_ = (
        ("input", c.c_uint64),
        ("step", c.c_int64),
    )


class LoopOptions(c.Structure):
    _fields_ = (
        ("rounds", c.c_uint64),
        ("feeds", c.POINTER(Feed)),
        ("advances", c.POINTER(Advance)),
        ("stops", c.POINTER(c.c_int64)),
        ("feed_count", c.c_uint32),
        ("advance_count", c.c_uint32),
        ("stop_count", c.c_uint32),
        ("stop_output", c.c_uint32),
    )


# name: [result, arguments...]
FUNCTIONS: dict[str, list[Any]] = {
    "uopd_error": [c.c_char_p],
    "uopd_set_interrupt_check": [None, c.c_void_p],
    "uopd_connect": [c.c_int, c.c_char_p, c.c_void_p],
    "uopd_disconnect": [None, c.c_void_p],
    "uopd_check": [c.c_int, c.c_void_p],
    "uopd_device": [c.POINTER(Device), c.c_void_p],
    "uopd_synchronize": [c.c_int, c.c_void_p],
    "uopd_cancel": [c.c_int, c.c_void_p],
    "uopd_status_json": [c.c_int, c.c_void_p, c.c_void_p],
    "uopd_trace": [c.c_int, c.c_void_p, c.c_uint64, c.c_void_p, c.c_void_p],
    "uopd_buffer_create": [c.c_int, c.c_void_p, c.c_uint64, c.c_void_p],
    "uopd_buffer_destroy": [c.c_int, c.c_void_p, c.c_uint32],
    "uopd_buffer_seal": [c.c_int, c.c_void_p, c.c_uint32],
    "uopd_write": [c.c_int, c.c_void_p, c.POINTER(View), c.c_void_p],
    "uopd_read": [c.c_int, c.c_void_p, c.POINTER(View), c.c_void_p],
    "uopd_program_create": [c.c_int, c.c_void_p, c.c_char_p, c.c_void_p],
    "uopd_program_destroy": [c.c_int, c.c_void_p, c.c_uint32],
    "uopd_run": [c.c_int, c.c_void_p, c.POINTER(Batch), c.c_void_p],
    "uopd_batch_create": [c.c_int, c.c_void_p, c.POINTER(Batch), c.c_void_p],
    "uopd_batch_destroy": [c.c_int, c.c_void_p, c.c_uint32],
    "uopd_batch_run": [c.c_int, c.c_void_p, c.c_uint32, c.POINTER(Arguments), c.c_void_p],
    "uopd_model_load": [c.c_int, c.c_void_p, c.c_char_p, c.c_void_p],
    "uopd_model_create": [c.c_int, c.c_void_p, c.c_char_p, c.POINTER(View), c.c_uint32, c.c_void_p],
    "uopd_model_destroy": [None, c.c_void_p],
    "uopd_model_info": [c.POINTER(ModelInfo), c.c_void_p],
    "uopd_model_run": [c.c_int, c.c_void_p, c.c_void_p, c.c_void_p],
    "uopd_model_save": [c.c_int, c.c_void_p, c.c_char_p],
    "uopd_model_rewrite": [c.c_int, c.c_void_p, c.c_char_p, c.c_char_p, c.c_char_p],
    "uopd_model_entry": [c.c_int, c.c_void_p, c.c_char_p, c.c_void_p],
    "uopd_model_fit": [c.c_int, c.c_void_p, c.POINTER(Port), c.c_uint32, c.c_void_p],
    "uopd_model_read": [c.c_int, c.c_void_p, c.c_char_p, c.c_void_p, c.c_uint64],
    "uopd_model_write": [c.c_int, c.c_void_p, c.c_char_p, c.c_void_p, c.c_uint64],
    "uopd_model_reset": [c.c_int, c.c_void_p],
    "uopd_model_seed": [c.c_int, c.c_void_p, c.c_uint32],
    "uopd_model_publish": [c.c_int, c.c_void_p, c.c_char_p, c.c_char_p, c.POINTER(PublishOptions)],
    "uopd_model_publish_external": [
        c.c_int,
        c.c_void_p,
        c.c_char_p,
        c.c_char_p,
        c.c_char_p,
        c.POINTER(PublishOptions),
    ],
    "uopd_publish_warning": [c.c_char_p],
    "uopd_model_unload": [c.c_int, c.c_void_p, c.c_char_p],
    "uopd_model_attach": [c.c_int, c.c_void_p, c.c_char_p, c.c_void_p],
    "uopd_model_fork": [c.c_int, c.c_void_p, c.c_void_p, c.c_void_p],
    "uopd_model_loop": [
        c.c_int,
        c.c_void_p,
        c.c_void_p,
        c.POINTER(LoopOptions),
        c.c_void_p,
        c.c_void_p,
    ],
    "uopd_loop_create": [c.c_int, c.c_void_p, c.c_void_p, c.POINTER(LoopOptions), c.c_void_p],
    "uopd_loop_next": [c.c_int, c.c_void_p, c.c_void_p],
    "uopd_loop_destroy": [None, c.c_void_p],
}
