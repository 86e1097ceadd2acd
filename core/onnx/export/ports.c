// The declarations of a graph's inputs and outputs.
#include "core/onnx/export/loaded.h"

static Pb__Type *contain(Writer *writer, Pb__Type *element, bool as_optional) {
    struct {
        Pb__Type type;
        Pb__Container container;
    } *made = scope_allocate(writer->scope, 1, sizeof *made);
    if (!made)
        return NULL;
    pb__type__init(&made->type);
    pb__container__init(&made->container);
    made->container.element = element;
    *(as_optional ? &made->type.maybe : &made->type.sequence) = &made->container;
    return &made->type;
}

Pb__Type *declare_type(Writer *writer, const OnnxPort *port) {
    struct {
        Pb__Type type;
        Pb__TensorType tensor;
        Pb__Shape shape;
        Pb__Extent extents[MAX_RANK], *list[MAX_RANK];
    } *made = port->dtype ? scope_allocate(writer->scope, 1, sizeof *made) : NULL;
    if (!made)
        return NULL;
    pb__type__init(&made->type);
    pb__tensor_type__init(made->type.tensor = &made->tensor);
    pb__shape__init(&made->shape);
    made->tensor.has_type = true;
    made->tensor.type = onnx_type_of(port->dtype);
    made->tensor.shape = port->rank < 0 ? NULL : &made->shape;
    made->shape.extents = made->list;
    for (int axis = 0; axis < port->rank; axis++) {
        Pb__Extent *extent = made->list[made->shape.n_extents++] = &made->extents[axis];
        pb__extent__init(extent);
        extent->has_size = port->shape[axis] >= 0;
        extent->size = port->shape[axis];
        extent->name = extent->has_size ? NULL : (char *)port->extent_names[axis];
    }
    Pb__Type *type = port->is_sequence ? contain(writer, &made->type, false) : &made->type;
    return port->is_optional ? contain(writer, type, true) : type;
}

Pb__Port *declare_port(Writer *writer, Name name, const OnnxPort *port) {
    Pb__Port *made = scope_allocate(writer->scope, 1, sizeof *made);
    if (!made)
        return NULL;
    pb__port__init(made);
    made->name = (char *)name;
    made->type = declare_type(writer, port);
    return made;
}
