# Einstein's notation, with the letters in the order of Julia's dimensions.

"The letters that are used once, in order, and then the batch dimensions."
implied_output(inputs::AbstractString) = String(sort!([each for each in inputs if isletter(each) && count(==(each), inputs) == 1])) * "..."

"""
    einsum("ij,jk->ik", A, B)

Sums of products. Each operand has a letter for each dimension, and `...` stands for batch dimensions, which broadcast.
"""
function einsum(equation::AbstractString, operands::Data...)
    sides = split(filter(!isspace, equation), "->"; limit = 2)
    output = length(sides) == 2 ? sides[2] : implied_output(sides[1])
    reversed_equation = join(reverse.(split(sides[1], ',')), ',') * "->" * reverse(output)
    return like_inputs(call("einsum", operands...; equation = reversed_equation), operands...)
end

VERSION >= v"1.11" && eval(Expr(:public, :einsum))
