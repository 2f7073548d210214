"""Rules that drive nvcc directly, with the flags of CMakeLists.txt."""

load("@environment//:nvcc.bzl", "NVCC")

HeadersInfo = provider(fields = ["files", "include_dirs"])

_ARCHITECTURE = "-gencode=arch=compute_90a,code=sm_90a"
_WARNINGS_AS_ERRORS = ["-Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror", "-Xptxas=--warn-on-spills"]
_SYSTEM_INCLUDE_DIRS = ["python", "xla", "nanobind/include", "nanobind/ext/robin_map/include"]

def _compile(ctx, source, flags):
    headers = [dep[HeadersInfo] for dep in ctx.attr.deps]
    system = ctx.attr._system_headers.label.workspace_root
    result = ctx.actions.declare_file("%s.objects/%s.o" % (ctx.label.name, source.short_path.replace("../", "")))
    arguments = ctx.actions.args()
    arguments.add_all(["-std=c++17", "-O3", _ARCHITECTURE, "-Xcompiler=-fPIC,-fvisibility=hidden"] + flags)
    arguments.add_all(_SYSTEM_INCLUDE_DIRS, format_each = "-isystem=" + system + "/%s")
    arguments.add_all(depset(transitive = [h.include_dirs for h in headers]), format_each = "-I%s")
    arguments.add_all(["-c", source, "-o", result])
    inputs = depset([source] + ctx.files._system_headers, transitive = [h.files for h in headers])
    ctx.actions.run(executable = NVCC, arguments = [arguments], inputs = inputs, outputs = [result], use_default_shell_env = True)
    return result

def _link(ctx, objects, result, flags):
    arguments = ctx.actions.args()
    wheel_libraries = NVCC.rsplit("/", 2)[0] + "/lib"  # nvcc looks in lib64, which the wheel lacks.
    arguments.add_all([_ARCHITECTURE, "-cudart=static", "-L" + wheel_libraries, "-o", result] + flags + objects)
    ctx.actions.run(executable = NVCC, arguments = [arguments], inputs = objects, outputs = [result], use_default_shell_env = True)

def _header_library(ctx):
    deps = [dep[HeadersInfo] for dep in ctx.attr.deps]
    parts = [ctx.label.workspace_root, ctx.label.package, ctx.attr.include_dir]
    return [
        DefaultInfo(files = depset(ctx.files.hdrs)),
        HeadersInfo(
            files = depset(ctx.files.hdrs, transitive = [dep.files for dep in deps]),
            include_dirs = depset(["/".join([p for p in parts if p])], transitive = [dep.include_dirs for dep in deps]),
        ),
    ]

def _nanobind_extension(ctx):
    abi3 = ["-DPy_LIMITED_API=0x030C0000", "-DNDEBUG", "-DNB_COMPACT_ASSERTIONS"]
    objects = [_compile(ctx, source, abi3 + _WARNINGS_AS_ERRORS) for source in ctx.files.srcs]
    objects.append(_compile(ctx, ctx.file._nanobind, abi3 + ["-Xcompiler=-fno-strict-aliasing"]))
    result = ctx.actions.declare_file(ctx.label.name + ".abi3.so")
    _link(ctx, objects, result, ["-shared", "-Xlinker=--exclude-libs,ALL"])
    return [DefaultInfo(files = depset([result]))]

def _host_test(ctx):
    result = ctx.actions.declare_file(ctx.label.name)
    _link(ctx, [_compile(ctx, source, _WARNINGS_AS_ERRORS) for source in ctx.files.srcs], result, [])
    return [DefaultInfo(executable = result)]

def _python_package(ctx):
    places = {source: source.short_path for source in ctx.files.srcs}
    places[ctx.file.extension] = "jax_cluster/" + ctx.file.extension.basename
    places.update({header: "jax_cluster/include/jax_cluster/" + header.basename for header in ctx.files.headers})
    files = []
    for source, place in places.items():
        files.append(ctx.actions.declare_file(ctx.label.name + "/" + place))
        ctx.actions.symlink(output = files[-1], target_file = source)
    return [DefaultInfo(files = depset(files))]

_COMPILED = {
    "srcs": attr.label_list(allow_files = [".cc", ".cu"]),
    "deps": attr.label_list(providers = [HeadersInfo]),
    "_system_headers": attr.label(default = "@environment//:headers"),
    "_nanobind": attr.label(default = "@environment//:nanobind_library", allow_single_file = True),
}

header_library = rule(_header_library, attrs = {
    "hdrs": attr.label_list(allow_files = True),
    "include_dir": attr.string(),
    "deps": attr.label_list(providers = [HeadersInfo]),
})
nanobind_extension = rule(_nanobind_extension, attrs = _COMPILED)
host_test = rule(_host_test, attrs = _COMPILED, test = True)
python_package = rule(_python_package, attrs = {
    "srcs": attr.label_list(allow_files = True),
    "extension": attr.label(allow_single_file = True),
    "headers": attr.label(),
})
