"""libbriki: the C API, the core, and the backends that need no plug-in."""

from SCons.Script import Action, Import

from dependencies import LIBRARIES, ask_compiler

Import("env")

ISA_FLAGS = {
    "x86_64": {
        "avx512": ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mavx2", "-mfma", "-mf16c"],
        "avx2": ["-mavx2", "-mfma", "-mf16c"],
        "portable": [],
    },
    "aarch64": {"neon": []},
}

is_gcc = "clang" not in ask_compiler(env, "--version")
isas = ISA_FLAGS.get(env["MACHINE"], {"portable": []})
if env["isas"]:
    isas = {name: isas[name] for name in env["isas"].split(",")}

# GCC would spill pointers into vector registers, and reloading one then waits behind every queued multiply-add.
if env["MACHINE"] == "x86_64" and is_gcc:
    no_vector_spills = "-mtune-ctrl=^inter_unit_moves_to_vec,^inter_unit_moves_from_vec"
    isas = {name: [*flags, no_vector_spills] for name, flags in isas.items()}

# Clang warns of each `omp simd` loop that it leaves scalar.
if not is_gcc:
    isas = {name: [*flags, "-Wno-pass-failed"] for name, flags in isas.items()}

# Inline checks of every address in the unrolled loops would take many minutes to compile. ASan's calls cover them.
if "address" in env["sanitize"] and is_gcc:
    leaner = ["-fno-sanitize=null,alignment,object-size,pointer-overflow", "-fno-sanitize-address-use-after-scope"]
    leaner.append("--param=asan-instrumentation-with-call-threshold=0")
    isas = {name: [*flags, *leaner] for name, flags in isas.items()}

shared_folders = ["", "attention/", "direct/", "map/", "sliding/", "winograd/"]
kernel_folders = {32: [*shared_folders, "boxed/", "narrow/", "paired/", "stem/"], 64: shared_folders}
kernels = [
    env.Objects(
        [f"backends/cpu/kernels/{folder}*.c" for folder in kernel_folders[bits]],
        suffix=f"_{isa}_f{bits}",
        CFLAGS=[*env["CFLAGS"], *flags, "-ffp-contract=fast", "-fopenmp-simd", "-fno-trapping-math"],
        CPPDEFINES=[*env["CPPDEFINES"], ("REAL_BITS", bits), ("VARIANT_SUFFIX", f"{isa}_f{bits}")],
    )
    for isa, flags in isas.items()
    for bits in (32, 64)
]
cpu = env.Objects(
    ["backends/cpu/*.c", "backends/cpu/chain/*.c", "backends/cpu/fft/*.c", "backends/cpu/map/**/*.c"],
    CPPDEFINES=[*env["CPPDEFINES"], *(f"HAVE_{isa.upper()}" for isa in isas)],
)

# Plug-ins and the backends' tests link these too.
env["BASE_OBJECTS"] = env.Objects(["base/*.c", "backends/common/*.c"])
env["BACKEND_OBJECTS"] = [*env.Objects(["backends/reference/*.c"]), *cpu, *kernels]

generated = env.Dir("$BUILD/generated")
schema_source, schema_header = env.Command(
    [generated.File(f"core/onnx/schema.pb-c.{ending}") for ending in "ch"],
    "#core/onnx/schema.proto",
    Action(f"protoc-c --c_out={generated.path} $SOURCE", "building $TARGET"),
)
env.Alias("compile_commands", schema_header)
with_schema = {"CPPPATH": [*env["CPPPATH"], generated]}
core = [
    *env.Objects(["core/*.c", *(f"core/{part.name}/**/*.c" for part in env.Glob("#core/*") if part.name != "onnx")]),
    *env.Objects(["core/onnx/**/*.c"], **with_schema),
    *env.SharedObject("$BUILD/obj/core/onnx/schema", schema_source, CPPDEFINES=["NDEBUG"], **with_schema),
]
# abidiff reads the public functions' types from their debug information.
env["CORE_OBJECTS"] = [*core, *env.Objects(["capi/*.c"], CFLAGS=[*env["CFLAGS"], "-g2"])]

exports = env.File("#capi/exports.map")
# macOS has no versions of symbols. There, -fvisibility=hidden alone limits the exports.
naming = "-Wl,-install_name,@rpath/${TARGET.file}" if env["FOR_MACOS"] else f"-Wl,--version-script={exports.path}"
env["LIBRARY"] = env.SharedLibrary(
    "$BUILD/lib/briki",
    [env["BASE_OBJECTS"], env["BACKEND_OBJECTS"], env["CORE_OBJECTS"]],
    SHLIBVERSION="1",
    LIBS=[*env["LIBS"], *LIBRARIES],
    LINKFLAGS=[*env["LINKFLAGS"], naming, *env["STAYING_LOADED"]],
)
env.Depends(env["LIBRARY"], exports)
env.Alias("library", env["LIBRARY"])
env.Default("library")
