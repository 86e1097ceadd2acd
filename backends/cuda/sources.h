// The text of each file in kernels/, which the build embeds.
#pragma once

extern const char source_prelude[], source_reduce[], source_map[], source_max_pool[], source_max_pool_grad[];
extern const char source_team[], source_row_map[];
extern const char source_sample[], source_nonzero[], source_suppress[];
extern const char source_resample[], source_gather[], source_scatter[], source_top_k[];
extern const char source_depthwise[], source_tensor_core[], source_gemm_tiles[], source_gemm[], source_halo[];
extern const char source_repack[], source_pad[];
extern const char source_linear[], source_attention_parts[], source_attention[], source_attention_grad[];
