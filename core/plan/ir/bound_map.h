// A bound map is a map together with the values that its operands use. Two are fused by aligning their index spaces
// and then joining their code.
#pragma once

#include "core/launch/maps.h"

// RAW_RESULT is input 0 of an epilogue: what its job computed, before it is stored anywhere.
enum { NO_VALUE = -1, RAW_RESULT = -2 };

// Plain numbers are inputs of a plan. What is computed from an invariant one is kept until it changes.
enum { NOT_A_NUMBER, INVARIANT_NUMBER, VARYING_NUMBER };

// One Arg of a logged call.
typedef struct {
    int32_t value;  // which of the IR's values it points into
    int32_t number; // unless NOT_A_NUMBER, `arg.integer` says which of the run's numbers it is
    Arg arg;        // the offset into the value in bytes, or the Arg itself
} Use;

typedef struct {
    Map map;
    Use uses[MAP_MAX_OPERANDS];
} BoundMap;

#define ALL_OUTPUTS UINT32_MAX

// Copies a dense (rows, channels) matrix from one place to another.
BoundMap matrix_copy(int64_t rows, int64_t channels, DType dtype, int alignment, Use from, Use to);

// Makes two axes of one, the second of which has the extent `inner`. False if the map has too many.
bool split_axis(Map *map, int axis, int64_t inner);

// Rewrites `other` over the space of `base`, whose axes may be split for it, so that the two named operands address
// the same element everywhere. False, with both in any state, if strides cannot say that.
bool align_maps(BoundMap *base, int base_operand, BoundMap *other, int other_operand);

// One map that computes the outputs in the bit masks, of two maps over the same space. `second` gets what
// `first` would store without a trip through memory, and unless `exact`, without rounding it to a half type.
// `first` may be null. False if the result is too large, or would depend on the order of elements.
bool fuse_maps(BoundMap *fused, const BoundMap *first, uint32_t first_outputs, const BoundMap *second,
               uint32_t second_outputs, bool exact);

// Keeps only these outputs, and what they need.
void prune_outputs(BoundMap *bound, uint32_t outputs);

// Whether it has the form of a prologue or an epilogue: (rows, channels), dense along the channels.
bool suits_offer(const BoundMap *bound);

bool is_plain_copy(const BoundMap *bound); // from memory, in one type
bool uses_instruction(const BoundMap *bound, int code);
bool takes_extreme(const BoundMap *bound);
// Roughly, in additions. Work that varies along one axis alone is left out, since kernels hoist it.
int cost_per_element(const BoundMap *bound);

int64_t operand_elements(const Map *map, int operand); // distinct ones
int64_t operand_bytes(const BoundMap *bound, int operand);
int64_t input_bytes(const BoundMap *bound);
// Whether it has an element of its own at each position, and so is neither broadcast nor reduced.
bool operand_is_full(const Map *map, int operand);
// Whether two positions may share an element, as sliding windows do. Broadcast axes do not count.
bool operand_overlaps(const Map *map, int operand);
// Whether two operands that use the same value surely share no byte.
bool operands_are_disjoint(const BoundMap *a, int in_a, const BoundMap *b, int in_b);
// Whether the two address the same element at each position.
bool operands_coincide(const BoundMap *a, int in_a, const BoundMap *b, int in_b);
