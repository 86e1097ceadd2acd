// A piece is a map together with what its operands are. Fusion is lining two pieces up and weaving them into one.
#pragma once

#include "core/launch/maps.h"

enum { NO_VALUE = -1, RAW_RESULT = -2 /* an epilogue's input 0 */ };

// Plain numbers are inputs of a plan. Work on a steady one may be kept for as long as it stays the same.
enum { NOT_A_NUMBER, STEADY_NUMBER, VARYING_NUMBER };

// One Arg of a recorded call.
typedef struct {
    int32_t value;  // which of the trace's values it points into
    int32_t number; // unless NOT_A_NUMBER, `arg.integer` says which of the run's numbers it is
    Arg arg;        // the offset into the value in bytes, or the Arg itself
} Use;

typedef struct {
    Map map;
    Use uses[MAP_MAX_OPERANDS];
} Piece;

#define ALL_OUTPUTS UINT32_MAX

// Copies a dense (rows, channels) matrix from one place to another.
Piece piece_of_matrix(int64_t rows, int64_t channels, DType dtype, int alignment, Use from, Use to);

// Rewrites `guest` over the space of `host`, whose axes may be split for it, so that the two named operands address
// the same element everywhere. False, with both in any state, if strides cannot say that.
bool piece_align(Piece *host, int host_operand, Piece *guest, int guest_operand);

// One piece that computes the outputs in the bit masks, of two pieces over the same space. `second` gets what
// `first` would store without a trip through memory, and unless `exact`, without rounding it to a half type.
// `first` may be null. False if the result is too large, or would depend on the order of elements.
bool piece_weave(Piece *woven, const Piece *first, uint32_t first_outputs, const Piece *second, uint32_t second_outputs,
                 bool exact);

// Keeps only these outputs, and what they need.
void piece_prune(Piece *piece, uint32_t outputs);

// Whether a backend may be offered it as a prologue or an epilogue.
bool piece_suits_offer(const Piece *piece);

bool piece_has_code(const Piece *piece, int code);
bool piece_takes_extreme(const Piece *piece);
// Roughly, in additions for each element, leaving out what only small operands feed.
int piece_cost(const Piece *piece);

int64_t operand_elements(const Map *map, int operand); // distinct ones
int64_t operand_bytes(const Piece *piece, int operand);
int64_t piece_input_bytes(const Piece *piece);
bool operand_is_full(const Map *map, int operand);
bool operands_coincide(const Piece *a, int in_a, const Piece *b, int in_b);
