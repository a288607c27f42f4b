"""Builds the C kernels. Without a compiler the install goes on, and the package runs on torch kernels."""

import os
import shutil
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = "kernels/hf_quant_kernels/cpu/csrc"


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if self.compiler.compiler_type == "msvc":
            self._use_clang_cl()
            ext.extra_compile_args = ["/clang:-O3", "/clang:-std=gnu11"]
        else:
            ext.extra_compile_args, ext.libraries = ["-O3", "-std=gnu11", "-fvisibility=hidden", "-g0"], ["m"]
        super().build_extension(ext)

    def _use_clang_cl(self) -> None:
        """The kernels use GNU C's vector types. clang-cl has them, and takes the flags and headers of cl.exe."""
        if not self.compiler.initialized:
            self.compiler.initialize()
        usual = os.path.join(os.environ.get("PROGRAMFILES", ""), "LLVM", "bin")
        if not (found := shutil.which("clang-cl") or shutil.which("clang-cl", path=usual)):
            raise CompileError("on Windows, the CPU kernels need clang-cl, from LLVM 19 or later")
        self.compiler.cc = found


setup(
    ext_modules=[
        Extension(
            "hf_quant_kernels.cpu._native",
            sorted(glob(f"{SOURCES}/*.c")),
            depends=sorted(glob(f"{SOURCES}/*.h")),
            py_limited_api=True,
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
