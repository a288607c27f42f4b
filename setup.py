"""Builds the C kernels. Without a compiler the install goes on, and the package runs on torch kernels."""

from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

SOURCES = "kernels/hf_quant_kernels/cpu/csrc"
FLAGS = ["-O3", "-std=gnu11", "-fvisibility=hidden", "-g0"]


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        try:
            ext.extra_compile_args, ext.extra_link_args = [*FLAGS, "-fopenmp"], ["-fopenmp"]
            super().build_extension(ext)
        except CCompilerError:
            self.warn("this compiler has no OpenMP; building single-threaded CPU kernels")
            ext.extra_compile_args, ext.extra_link_args = FLAGS, []
            super().build_extension(ext)


setup(
    ext_modules=[
        Extension(
            "hf_quant_kernels.cpu._native",
            sorted(glob(f"{SOURCES}/*.c")),
            depends=sorted(glob(f"{SOURCES}/*.h")),
            libraries=["m"],
            py_limited_api=True,
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
