"""Finds Python, nanobind, XLA's FFI headers and nvcc in the active Python environment."""

_QUERY = """
import glob, importlib.util, shutil, sysconfig
def folders(name):
    spec = importlib.util.find_spec(name)
    return list(spec.submodule_search_locations) if spec else []
print(sysconfig.get_path("include"))
print(folders("nanobind")[0])
print(folders("jaxlib")[0] + "/include")
print([*(path for root in folders("nvidia") for path in glob.glob(root + "/cu13/bin/nvcc")), shutil.which("nvcc")][0])
"""

_BUILD = """
package(default_visibility = ["//visibility:public"])
filegroup(
    name = "headers",
    srcs = glob(["python/**/*.h", "xla/xla/ffi/**/*.h", "nanobind/include/**", "nanobind/ext/**/*.h", "nanobind/src/**"]),
)
filegroup(name = "nanobind_library", srcs = ["nanobind/src/nb_combined.cpp"])
"""

def _python_environment(ctx):
    answer = ctx.execute([ctx.which("python3"), "-B", "-c", _QUERY])
    paths = answer.stdout.splitlines()
    if answer.return_code or paths[3] == "None":
        fail("The active Python environment needs nanobind, jaxlib and nvidia-cuda-nvcc.\n" + answer.stderr)
    for path, name in zip(paths, ["python", "nanobind", "xla"]):
        ctx.symlink(path, name)
    ctx.file("nvcc.bzl", "NVCC = %r\n" % paths[3])
    ctx.file("BUILD.bazel", _BUILD)

python_environment = repository_rule(_python_environment, local = True, environ = ["PATH"])
