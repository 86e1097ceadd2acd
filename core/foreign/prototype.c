// Prototypes, such as "void f(const float *x, float *y, int n = x_count, double slope)".
#include <stdio.h>

#include "core/foreign/foreign.h"

typedef struct {
    const char *spellings; // each between bars
    ffi_type *by_value;    // null if it cannot be passed so
    DType dtype;           // of a tensor that points to it, or 0
} CType;

static const CType c_types[] = {
    {"|float|", &ffi_type_float, BK_F32},
    {"|double|", &ffi_type_double, BK_F64},
    {"|int|int32_t|", &ffi_type_sint32, BK_I32},
    {"|int64_t|long|long long|ptrdiff_t|ssize_t|", &ffi_type_sint64, BK_I64},
    {"|unsigned|unsigned int|uint32_t|", &ffi_type_uint32},
    {"|size_t|uint64_t|unsigned long|unsigned long long|", &ffi_type_uint64},
    {"|int16_t|short|", &ffi_type_sint16, BK_I16},
    {"|uint16_t|unsigned short|", &ffi_type_uint16, BK_U16},
    {"|int8_t|signed char|", &ffi_type_sint8, BK_I8},
    {"|uint8_t|unsigned char|", &ffi_type_uint8, BK_U8},
    {"|bool|_Bool|", &ffi_type_uint8, BK_BOOL},
    {"|half|__half|_Float16|", NULL, BK_F16},
    {"|bfloat16|__nv_bfloat16|nv_bfloat16|", NULL, BK_BF16},
    {"|cudaStream_t|CUstream|", &ffi_type_pointer},
    {"|void|"},
};
_Static_assert(sizeof(long) == 8 && sizeof(size_t) == 8, "the table above is for LP64");

static bool is_one_of(const char *words, const char *spellings) {
    char wanted[160];
    return snprintf(wanted, sizeof wanted, "|%s|", words) < (int)sizeof wanted && strstr(spellings, wanted);
}

// A type and a name, as in "const float *x".
typedef struct {
    char type[128];
    Name name;
    bool constant;
    int stars;
} Declarator;

static Declarator read_declarator(Reader *reader) {
    Declarator read = {""};
    for (Name word;;) {
        const bool star = accept_mark(reader, "*");
        if (!star && !accept_name(reader, &word))
            return read;
        if (!star && is_one_of(word.chars, "|const|restrict|__restrict|__restrict__|extern|")) {
            read.constant |= name_is(&word, "const") && !read.stars;
            continue;
        }
        // What came last was not the name after all.
        const size_t length = strlen(read.type);
        if (*read.name.chars)
            snprintf(read.type + length, sizeof read.type - length, "%s%s", length ? " " : "", read.name.chars);
        read.name = star ? (Name){""} : word;
        read.stars += star;
    }
}

static const CType *find_type(Scope *scope, const Declarator *read) {
    if (!REQUIRE(scope, *read->type && *read->name.chars, BK_ERROR_ARGUMENT,
                 "each parameter needs a type and a name, but one is \"%s%s\"", read->type, read->name.chars))
        return NULL;
    for (int i = 0; i < COUNT_OF(c_types) && read->stars <= 1; i++)
        if (is_one_of(read->type, c_types[i].spellings))
            return &c_types[i];
    refuse(scope, BK_ERROR_ARGUMENT, "%s has the type \"%s%.*s\", which cannot be passed", read->name.chars, read->type,
           read->stars, "****");
    return NULL;
}

static int find_shape(const Foreign *foreign, Name name) {
    char *suffix = strrchr(name.chars, '_');
    if (!suffix || strcmp(suffix, "_shape") != 0)
        return -1;
    *suffix = '\0';
    return find_tensor(foreign, name.chars);
}

static void pass_pointer(Scope *scope, const Foreign *foreign, const Declarator *read, DType dtype, const Name *source,
                         Function *function, Passing *passing) {
    const bool is_gradient = strncmp(source->chars, "grad_", 5) == 0;
    const int tensor = find_tensor(foreign, source->chars + (is_gradient ? 5 : 0));
    if (tensor < 0) {
        passing->kind = PASS_SHAPE;
        passing->tensor = find_shape(foreign, *source);
        if (REQUIRE(scope, passing->tensor >= 0, BK_ERROR_ARGUMENT,
                    "the pointer \"%s\" is none of the op's tensors (%s, %s), nor a gradient or shape of one",
                    source->chars, foreign->op.inputs, foreign->op.outputs) &&
            !(dtype == BK_I64 && read->constant))
            refuse(scope, BK_ERROR_ARGUMENT, "%s must be a const int64_t *", source->chars);
        return;
    }
    if (!REQUIRE(scope, dtype, BK_ERROR_ARGUMENT, "%s points to %s, which is no tensor's element type", source->chars,
                 read->type) ||
        !REQUIRE(scope, !is_gradient || dtype_is_float(dtype), BK_ERROR_ARGUMENT, "%s must point to a floating type",
                 source->chars) ||
        !REQUIRE(scope, !function->dtypes[tensor] || function->dtypes[tensor] == dtype, BK_ERROR_ARGUMENT,
                 "%s is taken as both %s and %s", foreign->tensors[tensor].name.chars,
                 dtype_name(function->dtypes[tensor]), dtype_name(dtype)))
        return;
    passing->kind = is_gradient ? PASS_GRADIENT : PASS_TENSOR;
    passing->tensor = tensor;
    function->dtypes[tensor] = dtype;
    *(is_gradient ? &function->gradients : &function->tensors) |= 1u << tensor;
}

// Gives whether the parameter points to const.
static bool read_parameter(Reader *reader, const Foreign *foreign, Function *function) {
    Scope *scope = reader->scope;
    const Declarator read = read_declarator(reader);
    const CType *type = find_type(scope, &read);
    if (!type)
        return false;
    Passing *passing = &function->passings[function->count];
    passing->name = read.name;
    const bool by_address = read.stars || type->by_value == &ffi_type_pointer;
    function->types[function->count++] = by_address ? &ffi_type_pointer : type->by_value;
    const bool renamed = accept_mark(reader, "=");
    if (by_address) {
        const Name source = renamed ? expect_name(reader, "a tensor") : read.name;
        if (!read.stars || (name_is(&source, "stream") && strcmp(read.type, "void") == 0))
            passing->kind = PASS_STREAM;
        else
            pass_pointer(scope, foreign, &read, type->dtype, &source, function, passing);
    } else if (REQUIRE(scope, type->by_value, BK_ERROR_ARGUMENT, "%s is a %s, which cannot be passed by value",
                       read.name.chars, read.type) &&
               REQUIRE(scope, renamed || find_tensor(foreign, read.name.chars) < 0, BK_ERROR_ARGUMENT,
                       "%s is a tensor, so it must be a pointer", read.name.chars)) {
        Reader own_name = *reader;
        own_name.at = passing->name.chars;
        passing->expression = renamed ? reader->at : own_name.at;
        if (!read_expression(renamed ? reader : &own_name).whole && !dtype_is_float(type->dtype))
            refuse(scope, BK_ERROR_ARGUMENT, "%s has the type %s, but its value is a float", read.name.chars,
                   read.type);
    }
    return read.constant;
}

static void check_access(Scope *scope, const Foreign *foreign, const Function *function, const bool *constant) {
    bool has_stream = false;
    for (int i = 0; i < function->count; i++) {
        const Passing *passing = &function->passings[i];
        has_stream |= passing->kind == PASS_STREAM;
        if (passing->kind != PASS_TENSOR && passing->kind != PASS_GRADIENT)
            continue;
        const bool is_input = passing->tensor < foreign->input_count;
        const bool written = passing->kind == PASS_GRADIENT ? is_input : !is_input && !function->backward;
        if (written == constant[i])
            refuse(scope, BK_ERROR_ARGUMENT, "the %s %s %s, so it must %spoint to const",
                   function->backward ? "backward" : "forward", written ? "writes" : "only reads", passing->name.chars,
                   written ? "not " : "");
    }
    if (function->on_gpu && !has_stream)
        refuse(scope, BK_ERROR_ARGUMENT, "a function for cuda must take a cudaStream_t, and enqueue its work there");
}

static void check_coverage(Scope *scope, const Foreign *foreign, const Function *function) {
    const uint32_t inputs = (1u << foreign->input_count) - 1;
    if (function->backward && !(function->gradients & inputs && function->gradients & ~inputs))
        refuse(scope, BK_ERROR_ARGUMENT, "a backward must take the gradient of an output, and that of an input");
    for (int i = 0; i < foreign->tensor_count && !function->backward; i++)
        if (!(function->tensors >> i & 1))
            refuse(scope, BK_ERROR_ARGUMENT, "the forward does not take %s", foreign->tensors[i].name.chars);
}

void read_prototype(Scope *scope, const Foreign *foreign, Function *function) {
    Reader reader = {scope, function->prototype, foreign->numbers, foreign->number_count};
    const Declarator head = read_declarator(&reader);
    const char *result = *head.type ? head.type : head.name.chars; // the function's name is optional
    if (head.stars || !is_one_of(result, "|void|int|int32_t|cudaError_t|CUresult|"))
        refuse(scope, BK_ERROR_ARGUMENT, "the function must return void, or an int that is 0 for success");
    expect_mark(&reader, "(");
    bool constant[FOREIGN_MAX_PARAMETERS] = {0};
    do {
        const int position = function->count;
        if (REQUIRE(scope, position < FOREIGN_MAX_PARAMETERS, BK_ERROR_ARGUMENT, "it has more than %d parameters",
                    FOREIGN_MAX_PARAMETERS))
            constant[position] = read_parameter(&reader, foreign, function);
    } while (accept_mark(&reader, ","));
    expect_mark(&reader, ")");
    accept_mark(&reader, ";");
    expect_end(&reader);
    function->backward = function->gradients != 0;
    check_coverage(scope, foreign, function);
    check_access(scope, foreign, function, constant);
    ffi_type *returned = strcmp(result, "void") == 0 ? &ffi_type_void : &ffi_type_sint32;
    if (!scope->error &&
        ffi_prep_cif(&function->interface, FFI_DEFAULT_ABI, (unsigned)function->count, returned, function->types))
        refuse(scope, BK_ERROR_UNSUPPORTED, "libffi cannot call such a function");
}
