"""Build the C kernels. Without a compiler the install goes on, and the plain PyTorch path serves."""

from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError


class BuildKernels(build_ext):
    def build_extension(self, extension: Extension) -> None:
        flags = extension.extra_compile_args
        try:
            extension.extra_compile_args, extension.extra_link_args = [*flags, "-fopenmp"], ["-fopenmp"]
            super().build_extension(extension)
        except CCompilerError:  # Apple's clang has no OpenMP: build for one thread.
            extension.extra_compile_args, extension.extra_link_args = flags, []
            super().build_extension(extension)


setup(
    ext_modules=[
        Extension(
            "posenc._ops.engines._kernels",
            sources=sorted(glob("src/posenc/_ops/engines/csrc/*.c")),
            depends=sorted(glob("src/posenc/_ops/engines/csrc/*.h")),
            extra_compile_args=["-O3", "-g0", "-Wno-psabi", "-fvisibility=hidden", "-ffp-contract=fast"],
            libraries=["m"],
            py_limited_api=True,
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
