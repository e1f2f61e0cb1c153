"""Builds the CPU code as a plain shared library, tied to neither Python's ABI nor torch's."""

import contextlib
import shutil
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

if sys.platform != "linux":
    sys.exit(f"featstore runs on Linux only (it needs memfd), and this is {sys.platform}.")


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + ".so"

    def run(self) -> None:
        for extension in self.extensions:
            extension.extra_compile_args.append("-g" if self.debug else "-g0")
        super().run()
        # Python started in the checkout imports the checkout, even after `pip install .`.
        for extension in self.extensions:
            with contextlib.suppress(OSError):
                beside_source = Path(self.get_ext_filename(extension.name))
                fresh = shutil.copy(self.get_ext_fullpath(extension.name), f"{beside_source}.new")
                Path(fresh).replace(beside_source)


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=[*find_packages(include=["featstore*"]), "featstore.kernels.csrc"],
    package_dir={"featstore.kernels.csrc": "csrc"},
    package_data={"featstore": ["py.typed"], "featstore.kernels.csrc": ["*.cu", "*.h"]},
    include_package_data=False,
    ext_modules=[
        Extension(
            "featstore.kernels.libfeatstore",
            sources=sorted(map(str, Path("csrc").glob("*.cpp"))),
            depends=sorted(map(str, Path("csrc").glob("*.h"))),
            language="c++",
            extra_compile_args=[
                "-std=c++17",
                "-O3",
                "-pthread",
                "-fvisibility=hidden",
                "-fno-strict-aliasing",
                "-ffp-contract=off",
                "-fno-math-errno",
            ],
            extra_link_args=["-pthread"],
            libraries=["dl"],
        )
    ],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": AnyPythonWheel},
)
