"""Builds the optional C extension. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

KERNELS = "client/dataserver_client/device/kernels"  # whose arithmetic the extension shares

native = Extension(
    "dataserver.native._native",
    sources=sorted(glob("dataserver/native/src/*.c")),
    depends=sorted(glob("dataserver/native/src/*.h") + glob(f"{KERNELS}/*.h")),
    include_dirs=[KERNELS],
    extra_compile_args=[
        "-std=gnu11",
        "-O3",
        "-fvisibility=hidden",
        "-ffp-contract=off",  # a fused multiply-add would round differently from NumPy and Pillow
        "-fno-trapping-math",  # changes no result, and lets the filter weights vectorise
        "-fno-math-errno",  # lets square roots vectorise, and needs no maths library
        "-fno-wrapv",  # Python's own flags turn it on, which slows the inner loops
    ],
    py_limited_api=True,
    optional=True,  # without a compiler, the Python fallbacks do the work
)

setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})
