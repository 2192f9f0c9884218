"""Build the C kernels. Without a compiler the install goes on, and the plain PyTorch path serves."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

# A free-threaded Python has no stable ABI, so there the wheel is for that one release.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    ext_modules=[
        Extension(
            "posenc._ops.engines._kernels",
            sources=sorted(glob("src/posenc/_ops/engines/csrc/*.c")),
            depends=sorted(glob("src/posenc/_ops/engines/csrc/*.h")),
            define_macros=[("Py_LIMITED_API", "0x030A0000")] if STABLE_ABI else [],
            extra_compile_args=["-O3", "-g0", "-Wno-psabi", "-fvisibility=hidden", "-ffp-contract=fast"],
            libraries=["m", "dl"],
            py_limited_api=STABLE_ABI,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if STABLE_ABI else {},
)
