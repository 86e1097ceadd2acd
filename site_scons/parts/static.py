"""libbriki.a: one object that holds the library and what it uses, and shows a program only the bk_ functions."""

from SCons.Script import Action, Import

from dependencies import ask_compiler, find_archives

Import("env")

if archives := find_archives(env):
    objcopy, ar = (ask_compiler(env, f"-print-prog-name={name}") for name in ("objcopy", "ar"))
    whole = "$BUILD/obj/briki.o"
    commands = [
        f"$LINK -r -nostdlib -o {whole} $SOURCES -lgcc",
        f"{objcopy} --wildcard --keep-global-symbol='bk_*' --localize-hidden {whole}",
        f"{ar} rcsD $TARGET {whole}",
    ]
    env["STATIC_LIBRARY"] = env.Command(
        "$BUILD/lib/libbriki.a",
        [env["LIBRARY"][0].sources, archives],
        Action(" && ".join(commands), "building $TARGET"),
    )
    env.Alias("static", env["STATIC_LIBRARY"])
else:
    env.AlwaysBuild(
        env.Alias("static", [], "@echo 'libbriki.a is left out: it needs Linux, libffi.a, libprotobuf-c.a and libz.a'")
    )
