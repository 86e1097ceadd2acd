// A user's function with its numbers bound, as a kernel that a plan can keep.
#include <stdio.h>

#include "core/foreign/foreign.h"
#include "core/launch/jobs.h"

typedef union {
    float f32;
    double f64;
    uint8_t u8;
    uint16_t u16;
    uint32_t u32;
    uint64_t u64;
    const void *pointer;
} Value;

typedef struct {
    Kernel kernel;
    const Function *function;
    Value values[FOREIGN_MAX_PARAMETERS];
    int args[FOREIGN_MAX_PARAMETERS]; // where the address of a tensor is among the launch's Args
    Spec specs[FOREIGN_MAX_TENSORS];
} Bound;

static const ObjectKind bound_kind = {"foreign kernel", free};

static bk_error *run_bound(const Kernel *kernel, const Launch *launch) {
    const Bound *bound = (const Bound *)kernel;
    const Function *function = bound->function;
    Value values[FOREIGN_MAX_PARAMETERS];
    void *addresses[FOREIGN_MAX_PARAMETERS];
    for (int i = 0; i < function->count; i++) {
        const Passing *passing = &function->passings[i];
        if (passing->kind == PASS_NUMBER)
            values[i] = bound->values[i];
        else if (passing->kind == PASS_SHAPE)
            values[i].pointer = bound->specs[passing->tensor].shape;
        else
            values[i].pointer = passing->kind == PASS_STREAM ? launch->stream : launch->args[bound->args[i]].pointer;
        addresses[i] = &values[i];
    }
    ffi_sarg status = 0;
    ffi_call((ffi_cif *)&function->interface, function->address, &status, addresses);
    if (function->interface.rtype == &ffi_type_void || !(int32_t)status)
        return NULL;
    return fail(BK_ERROR_CALLBACK, "\"%s\" returned %d", function->prototype, (int32_t)status);
}

static Value convert_number(Scope *scope, const Passing *passing, const ffi_type *type, long double number) {
    if (type == &ffi_type_float)
        return (Value){.f32 = (float)number};
    if (type == &ffi_type_double)
        return (Value){.f64 = (double)number};
    const bool is_signed =
        type == &ffi_type_sint8 || type == &ffi_type_sint16 || type == &ffi_type_sint32 || type == &ffi_type_sint64;
    const long double half_range = (long double)(1ULL << (8 * type->size - 1));
    if (!REQUIRE(scope,
                 is_signed ? number >= -half_range && number < half_range : number >= 0 && number < 2 * half_range,
                 BK_ERROR_ARGUMENT, "%s is %.0Lf, which does not fit its type in the prototype", passing->name.chars,
                 number))
        return (Value){0};
    const uint64_t bits = is_signed ? (uint64_t)(int64_t)number : (uint64_t)number;
    if (type->size == 1)
        return (Value){.u8 = (uint8_t)bits};
    if (type->size == 2)
        return (Value){.u16 = (uint16_t)bits};
    return type->size == 4 ? (Value){.u32 = (uint32_t)bits} : (Value){.u64 = bits};
}

typedef struct {
    Tensor *items[2 * FOREIGN_MAX_TENSORS];
    int count;
    int positions[2][FOREIGN_MAX_TENSORS]; // of each tensor, and of each gradient
} Operands;

static void add_operands(Operands *operands, bool gradients, Tensor *const *tensors, uint32_t mask) {
    for (int i = 0; i < FOREIGN_MAX_TENSORS; i++) {
        if (mask >> i & 1) {
            operands->positions[gradients][i] = operands->count;
            operands->items[operands->count++] = tensors[i];
        }
    }
}

void launch_function(Scope *scope, const Foreign *foreign, const Function *function, const Sizes *sizes,
                     Tensor *const *tensors, Tensor *const *gradients) {
    const uint32_t inputs = (1u << foreign->input_count) - 1;
    const uint32_t written_tensors = function->backward ? 0 : ~inputs;
    Operands operands = {0};
    add_operands(&operands, false, tensors, function->tensors & ~written_tensors);
    add_operands(&operands, true, gradients, function->gradients & ~inputs);
    const int read_count = operands.count;
    add_operands(&operands, false, tensors, function->tensors & written_tensors);
    add_operands(&operands, true, gradients, function->gradients & inputs);
    bool writes_anything = false;
    for (int i = read_count; i < operands.count; i++)
        writes_anything |= element_count(operands.items[i]) > 0;
    Bound *bound = writes_anything && !scope->error ? scope_own(scope, object_new(&bound_kind, sizeof *bound)) : NULL;
    if (!bound)
        return;

    bound->kernel.run = run_bound;
    snprintf(bound->kernel.algorithm, sizeof bound->kernel.algorithm, "%s %s", foreign->name.chars,
             function->backward ? "backward" : "forward");
    bound->function = function;
    memcpy(bound->specs, sizes->specs, sizeof bound->specs);
    for (int i = 0; i < function->count; i++) {
        const Passing *passing = &function->passings[i];
        Reader reader = {scope, passing->expression, foreign->numbers, foreign->number_count, sizes->numbers};
        if (passing->kind == PASS_NUMBER)
            bound->values[i] = convert_number(scope, passing, function->types[i], read_expression(&reader).value);
        else
            bound->args[i] = operands.positions[passing->kind == PASS_GRADIENT][passing->tensor];
    }
    launch_external(scope, &bound->kernel, sizeof *bound, function->recordable, (Tensors){operands.items, read_count},
                    (Tensors){operands.items + read_count, operands.count - read_count});
}
