#include <pthread.h>

#include "core/onnx/operators/operator.h"

enum { MOST_NAMED_BY_OPS = 255 };

// The operators that the records of ops name.
static Operator named_by_ops[MOST_NAMED_BY_OPS + 1];

static void list_named_by_ops(void) {
    int cursor = 0, count = 0;
    for (const Op *op; count < MOST_NAMED_BY_OPS && (op = op_next(&cursor));)
        if (op->onnx)
            named_by_ops[count++] = operator_for_op(op);
}

static const Operator *const tables[] = {
    elementwise_operators, shape_operators,     making_operators,    indexing_operators,  reducing_operators,
    norm_operators,        window_operators,    resizing_operators,  sampling_operators,  detection_operators,
    product_operators,     signal_operators,    recurrent_operators, quantized_operators, sequence_operators,
    control_operators,     attention_operators, named_by_ops};

const Operator *operator_find(const char *name) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, list_named_by_ops);
    for (int table = 0; table < COUNT_OF(tables); table++)
        for (const Operator *kind = tables[table]; kind->name; kind++)
            if (strcmp(kind->name, name) == 0)
                return kind;
    return NULL;
}

InputPort operator_input(const Operator *kind, int position) {
    for (const char *at = kind->inputs; *at; at += *at == ',') {
        InputPort port = {.exists = true};
        for (; *at && *at != ','; at++) {
            port.optional |= *at == '?';
            port.repeats |= *at == '.';
            port.read |= *at == '!';
            port.form_only |= *at == '#';
            port.statistic |= *at == '%';
            port.gives_type |= *at == '=';
            port.quantization |= *at == '$';
            port.sequence |= *at == '*';
            port.any_kind |= *at == '@';
        }
        if (port.repeats || position-- == 0)
            return port;
    }
    return (InputPort){0};
}
