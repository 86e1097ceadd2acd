#include "core/onnx/operators/operator.h"

static const Operator *const tables[] = {elementwise_operators, shape_operators,    making_operators,
                                         indexing_operators,    reducing_operators, norm_operators,
                                         window_operators,      resizing_operators, sampling_operators,
                                         product_operators,     quantized_operators};

const Operator *operator_find(const char *name) {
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
        }
        if (port.repeats || position-- == 0)
            return port;
    }
    return (InputPort){0};
}
