// The instruction for each micro that computes.
#include "backends/cpu/map/x86/emitter.h"

typedef enum {
    BINARY,
    COMMUTING,
    UNARY,
    SHIFT,     // the result is in the first field, and `variant` in the register's
    NARROWING, // the result is in the field that may be memory
    FUSED,     // a multiply-add, which overwrites one argument
    UPDATING,  // overwrites the first argument
    TO_MASK,   // unary, from a register
    MASKING,   // the first argument is a mask
    BLENDING,
    OF_MASKS, // `variant` is the opcode for mask registers
} Form;

// How the instruction for f64 differs.
typedef enum { SAME, BY_PREFIX, BY_W, BY_OPCODE } Doubling;

typedef struct {
    uint8_t form;
    Opcode opcode;
    uint8_t doubling;
    bool has_immediate;
    uint8_t variant;
} Encoding;

// clang-format off
static const Encoding encodings[MICRO_CODE_COUNT] = {
    [MICRO_ADD]                = {COMMUTING, {MAP_0F,   NO_PREFIX, 0x58}, BY_PREFIX},       // vaddps
    [MICRO_SUB]                = {BINARY,    {MAP_0F,   NO_PREFIX, 0x5c}, BY_PREFIX},       // vsubps
    [MICRO_MUL]                = {COMMUTING, {MAP_0F,   NO_PREFIX, 0x59}, BY_PREFIX},       // vmulps
    [MICRO_DIV]                = {BINARY,    {MAP_0F,   NO_PREFIX, 0x5e}, BY_PREFIX},       // vdivps
    [MICRO_MIN]                = {BINARY,    {MAP_0F,   NO_PREFIX, 0x5d}, BY_PREFIX},       // vminps
    [MICRO_MAX]                = {BINARY,    {MAP_0F,   NO_PREFIX, 0x5f}, BY_PREFIX},       // vmaxps
    [MICRO_SQRT]               = {UNARY,     {MAP_0F,   NO_PREFIX, 0x51}, BY_PREFIX},       // vsqrtps
    [MICRO_ROUND]              = {UNARY,     {MAP_0F3A, PREFIX_66, 0x08}, BY_OPCODE, true}, // vroundps
    [MICRO_MUL_ADD]            = {FUSED,     {MAP_0F38, PREFIX_66, 0x98}, BY_W},            // vfmadd132ps
    [MICRO_MUL_SUB]            = {FUSED,     {MAP_0F38, PREFIX_66, 0x9a}, BY_W},            // vfmsub132ps
    [MICRO_NEG_MUL_ADD]        = {FUSED,     {MAP_0F38, PREFIX_66, 0x9c}, BY_W},            // vfnmadd132ps
    [MICRO_BLEND]              = {BLENDING,  {MAP_0F38, PREFIX_66, 0x65}, BY_W},            // vblendmps
    [MICRO_KEEP]               = {MASKING,   {MAP_0F,   NO_PREFIX, 0x54}, BY_PREFIX},       // vandps
    [MICRO_DROP]               = {MASKING,   {MAP_0F,   NO_PREFIX, 0x55}, BY_PREFIX},       // vandnps
    [MICRO_AND]                = {COMMUTING, {MAP_0F,   NO_PREFIX, 0x54}},                  // vandps
    [MICRO_AND_NOT]            = {BINARY,    {MAP_0F,   NO_PREFIX, 0x55}},                  // vandnps
    [MICRO_XOR]                = {COMMUTING, {MAP_0F,   NO_PREFIX, 0x57}},                  // vxorps
    [MICRO_INT_ADD]            = {COMMUTING, {MAP_0F,   PREFIX_66, 0xfe}},                  // vpaddd
    [MICRO_UNSIGNED_MIN]       = {COMMUTING, {MAP_0F38, PREFIX_66, 0x3b}},                  // vpminud
    [MICRO_SHIFT_LEFT]         = {SHIFT,     {MAP_0F,   PREFIX_66, 0x72}, SAME, true, 6},   // vpslld
    [MICRO_SHIFT_RIGHT]        = {SHIFT,     {MAP_0F,   PREFIX_66, 0x72}, SAME, true, 2},   // vpsrld
    [MICRO_SHIFT_RIGHT_SIGNED] = {SHIFT,     {MAP_0F,   PREFIX_66, 0x72}, SAME, true, 4},   // vpsrad
    [MICRO_PERMUTE]            = {BINARY,    {MAP_0F38, PREFIX_66, 0x16}},                  // vpermps
    [MICRO_FROM_INT]           = {UNARY,     {MAP_0F,   NO_PREFIX, 0x5b}},                  // vcvtdq2ps
    [MICRO_ROUND_TO_INT]       = {UNARY,     {MAP_0F,   PREFIX_66, 0x5b}},                  // vcvtps2dq
    [MICRO_TRUNC_TO_INT]       = {UNARY,     {MAP_0F,   PREFIX_F3, 0x5b}},                  // vcvttps2dq
    [MICRO_WIDEN_U8]           = {UNARY,     {MAP_0F38, PREFIX_66, 0x31}},                  // vpmovzxbd
    [MICRO_WIDEN_I8]           = {UNARY,     {MAP_0F38, PREFIX_66, 0x21}},                  // vpmovsxbd
    [MICRO_WIDEN_U16]          = {UNARY,     {MAP_0F38, PREFIX_66, 0x33}},                  // vpmovzxwd
    [MICRO_WIDEN_I16]          = {UNARY,     {MAP_0F38, PREFIX_66, 0x23}},                  // vpmovsxwd
    [MICRO_FROM_F16]           = {UNARY,     {MAP_0F38, PREFIX_66, 0x13}},                  // vcvtph2ps
    [MICRO_TO_F16]             = {NARROWING, {MAP_0F3A, PREFIX_66, 0x1d}, SAME, true},      // vcvtps2ph
    [MICRO_PACK_TO_I16]        = {BINARY,    {MAP_0F,   PREFIX_66, 0x6b}},                  // vpackssdw
    [MICRO_PACK_TO_U16]        = {BINARY,    {MAP_0F38, PREFIX_66, 0x2b}},                  // vpackusdw
    [MICRO_PACK_TO_U8]         = {BINARY,    {MAP_0F,   PREFIX_66, 0x67}},                  // vpackuswb
    [MICRO_SCALE]              = {BINARY,    {MAP_0F38, PREFIX_66, 0x2c}},                  // vscalefps
    [MICRO_FRACTION]           = {UNARY,     {MAP_0F3A, PREFIX_66, 0x56}, SAME, true},      // vreduceps
    [MICRO_RECIPROCAL]         = {UNARY,     {MAP_0F38, PREFIX_66, 0x4c}},                  // vrcp14ps
    [MICRO_TO_BF16]            = {UNARY,     {MAP_0F38, PREFIX_F3, 0x72}},                  // vcvtneps2bf16
    [MICRO_PAIR_TO_BF16]       = {BINARY,    {MAP_0F38, PREFIX_F2, 0x72}},                  // vcvtne2ps2bf16
    [MICRO_FIX_UP]             = {UPDATING,  {MAP_0F3A, PREFIX_66, 0x54}, SAME, true},      // vfixupimmps
    [MICRO_PICK_HALVES]        = {UPDATING,  {MAP_0F38, PREFIX_66, 0x7d, 1}},               // vpermt2w
    [MICRO_BYTE_PERMUTE]       = {BINARY,    {MAP_0F38, PREFIX_66, 0x8d}},                  // vpermb
    [MICRO_LOOK_UP]            = {UPDATING,  {MAP_0F38, PREFIX_66, 0x75}},                  // vpermi2b
    [MICRO_BYTE_BLEND]         = {BLENDING,  {MAP_0F38, PREFIX_66, 0x66}},                  // vpblendmb
    [MICRO_COMPARE]            = {BINARY,    {MAP_0F,   NO_PREFIX, 0xc2}, BY_PREFIX, true}, // vcmpps
    [MICRO_TEST]               = {COMMUTING, {MAP_0F38, PREFIX_66, 0x27}},                  // vptestmd
    [MICRO_BYTE_SIGNS]         = {TO_MASK,   {MAP_0F38, PREFIX_F3, 0x29}},                  // vpmovb2m
    [MICRO_BOTH]               = {OF_MASKS,  {MAP_0F,   NO_PREFIX, 0x54}, .variant = 0x41}, // vandps, kandw
    [MICRO_EITHER]             = {OF_MASKS,  {MAP_0F,   NO_PREFIX, 0x56}, .variant = 0x45}, // vorps, korw
};
// clang-format on

enum { A = 1, B = 2, C = 4 };

unsigned memory_arguments(const Micro *micro) {
    static const uint8_t by_form[OF_MASKS + 1] = {
        [BINARY] = B,   [COMMUTING] = A | B, [UNARY] = A,   [FUSED] = A | B | C,
        [UPDATING] = C, [MASKING] = B,       [BLENDING] = B};
    return micro->code == MICRO_STORE ? 0 : by_form[encodings[micro->code].form];
}

unsigned overwritten_arguments(const Micro *micro) {
    const Form form = encodings[micro->code].form;
    return form == FUSED ? A | B | C : form == UPDATING ? A : 0;
}

static Opcode in_lane(const Micros *micros, Opcode opcode, Doubling doubling) {
    if (!micros->doubles || doubling == SAME)
        return opcode;
    opcode.prefix = PREFIX_66;
    opcode.opcode += doubling == BY_OPCODE;
    opcode.w = doubling == BY_W || micros->wide;
    return opcode;
}

static bool is_register(Place place, int reg) { return !place.in_memory && place.base == reg; }

// The three forms differ in which argument they overwrite, and in which may be in memory.
static void arrange_multiply_add(VectorInstruction *instruction, const Place arguments[3]) {
    enum { TO_FORM_213 = 0x10, TO_FORM_231 = 0x20 };
    const Place a = arguments[0], b = arguments[1], c = arguments[2];
    const Place other = is_register(a, instruction->reg) ? b : a;
    if (is_register(c, instruction->reg)) {
        instruction->opcode.opcode += TO_FORM_231;
        instruction->first = a.in_memory ? b.base : a.base;
        instruction->second = a.in_memory ? a : b;
    } else {
        instruction->opcode.opcode += c.in_memory ? TO_FORM_213 : 0;
        instruction->first = c.in_memory ? other.base : c.base;
        instruction->second = c.in_memory ? c : other;
    }
}

static void emit_masked_move(Emitter *emitter, bool inverts, int result, int mask, Place value) {
    if (inverts)
        emit_vex(emitter->code,
                 (VectorInstruction){{MAP_0F, NO_PREFIX, 0x44}, 16, SPARE_MASK_K, 0, in_register(mask)}); // knotw
    const Opcode vmovups = in_lane(emitter->micros, (Opcode){MAP_0F, NO_PREFIX, 0x10}, BY_PREFIX);
    emit_vector(emitter, vmovups, result, 0, value, (inverts ? SPARE_MASK_K : mask) | ZEROING);
}

void emit_operation(Emitter *emitter, const Micro *micro, int result, const Place arguments[3]) {
    const Micros *micros = emitter->micros;
    const Encoding *encoding = &encodings[micro->code];
    const Form form = encoding->form;
    const Place a = arguments[0], b = arguments[1];
    VectorInstruction instruction = {in_lane(micros, encoding->opcode, encoding->doubling),
                                     micros->vector_bytes,
                                     result,
                                     a.base,
                                     b,
                                     .has_immediate = encoding->has_immediate,
                                     .immediate = micro->immediate};
    if (form == UNARY || form == TO_MASK || (form == COMMUTING && a.in_memory)) {
        instruction.first = form == COMMUTING ? b.base : 0;
        instruction.second = a;
    } else if (form == UPDATING) {
        instruction.first = b.base;
        instruction.second = arguments[2];
    } else if (form == SHIFT || form == NARROWING) {
        instruction.reg = form == SHIFT ? encoding->variant : a.base;
        instruction.first = form == SHIFT ? result : 0;
        instruction.second = form == SHIFT ? a : in_register(result);
    } else if (form == FUSED) {
        arrange_multiply_add(&instruction, arguments);
    } else if (form == BLENDING && micros->wide) {
        instruction.masking = arguments[2].base;
    } else if (form == BLENDING) {
        instruction.opcode = (Opcode){MAP_0F3A, PREFIX_66, 0x4a + micros->doubles}; // vblendvps
        instruction.has_immediate = true;
        instruction.immediate = (uint8_t)(arguments[2].base << 4);
    } else if (form == MASKING && micros->wide) {
        emit_masked_move(emitter, micro->code == MICRO_DROP, result, a.base, b);
        return;
    } else if (form == OF_MASKS && micros->wide) {
        emit_vex(emitter->code, (VectorInstruction){{MAP_0F, NO_PREFIX, encoding->variant}, 32, result, a.base, b});
        return;
    }
    (micros->wide ? emit_evex : emit_vex)(emitter->code, instruction);
}
