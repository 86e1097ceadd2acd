# Plans for Pascal and Volta, with the last of NVIDIA's libraries that serve them. It needs no GPU.
suites=(tests/backend/cuda_planning.c)
wheels=${BRIKI_TOOLS:-$PWD/.tools}/cuda-pascal
export BRIKI_CUDA_PATH=$wheels/nvidia/cudnn/lib:$wheels/nvidia/cublas/lib:$wheels/nvidia/cuda_nvrtc/lib:$wheels/nvidia/cufft/lib

prepare() {
    need_nvidia_wheels cuda-pascal "$wheels"
    build "$@"
}
