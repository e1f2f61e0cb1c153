"""The element types that kernels can cast between. Any type can be copied as it is."""

import torch

# In the order of FS_CAST_TYPES in csrc/convert.h.
CAST_TYPES = {
    torch.bool: "b8",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.uint16: "u16",
    torch.int16: "i16",
    torch.uint32: "u32",
    torch.int32: "i32",
    torch.uint64: "u64",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}

# What scaled int8 can stand for, in the order of FS_SCALED_TYPES.
SCALED_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_cast(source: torch.dtype, target: object) -> None:
    if not isinstance(target, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {target!r}")
    if source != target and not (source in CAST_TYPES and target in CAST_TYPES):
        raise TypeError(
            f"a gather cannot cast {source} to {target}: it casts among bool, the integers, "
            "float16, bfloat16, float32 and float64. Gather without dtype, then call .to()."
        )
