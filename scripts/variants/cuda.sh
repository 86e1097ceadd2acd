# Every suite on the GPU.
export BRIKI_DEVICE=cuda

why_unavailable() {
    env -u BRIKI_DEVICE "${BRIKI_PYTHON:-python3}" - <<'END'
import briki
try:
    briki.zeros(1, device="cuda")
except briki.Error as error:
    print(*str(error).split())
END
}
