# The code that a survey trusts without reading it.
#
# What each of these functions does follows from its arguments, and it changes nothing else. Of the library's state, it touches
# only what a replay checks or repeats. Whatever is not listed makes the Julia code run on each call.

const STANDARD_FUNCTIONS = Set(Symbol.(split("""
    + - * / \\ ^ // div fld cld mod mod1 rem divrem inv abs abs2 sign sqrt cbrt exp exp2 exp10 expm1 log log2 log10 log1p
    sin cos tan sinh cosh tanh asin acos atan atanh sinpi cospi hypot muladd round floor ceil trunc clamp min max minmax
    == != === !== < <= > >= isless isequal isapprox ! ~ & | xor << >> iszero isone isodd iseven isfinite isinf isnan
    zero one float eps typemin typemax floatmin floatmax oftype convert promote identity ifelse isnothing something ∘ |>
    size length ndims axes eltype isempty eachindex firstindex lastindex first last only in ∉ tail front
    getindex setindex! view maybeview dotview selectdim get get! haskey keys values pairs merge push! pop! pushfirst! popfirst!
    append! reshape vec permutedims transpose adjoint dropdims reverse circshift repeat cat vcat hcat hvcat vect stack
    typed_vcat typed_hcat typed_hvcat zeros ones fill fill! trues falses similar copy copyto! collect range ntuple detach
    sum prod maximum minimum count any all argmax argmin cumsum cumprod sort sortperm mean var std dot norm tril triu
    findmax findmin extrema eachslice eachrow eachcol asinh acosh reverse! findfirst findall hash bitcast enum_argument_error
    iterate indexed_iterate rest map foreach filter reduce foldl foldr mapreduce mapfoldl enumerate zip splat
    broadcast broadcasted broadcasted_kwsyntax materialize materialize! literal_pow
    tuple getfield setfield! getproperty setproperty! dotgetproperty hasproperty isdefined isa <: typeof typeassert fieldtype
    apply_type _apply_iterate _typeof_captured_variable has_free_typevars not_int kwcall kwerr diff_names structdiff
    """)))

union!(STANDARD_FUNCTIONS, first.(UNARY_OPS), first.(BINARY_OPS))

"These draw from the library's generator if they are given a device or a tensor. A call shows whether it drew from Julia's."
const DRAWING_FUNCTIONS = (rand, randn, Random.rand!, Random.randn!)

const OWN_FUNCTIONS = Set(Symbol.(split("""
    free! device f32 f64 nograd autocast withmode cast call call! call_outputs mean var std logsumexp softmax logsoftmax
    conv conv_transpose maxpool meanpool batchnorm instancenorm groupnorm layernorm flatten onecold onehotbatch batched_mul
    logitcrossentropy logitbinarycrossentropy binarycrossentropy mse mae huber_loss parameters state
    attention dot_product_attention
    grid_sample affine_grid unfold fold deform_conv roi_align box_iou
    gradient withgradient backward! grad grad! requires_grad requires_grad! zerograd! step! clipnorm! clipvalue! unscale!
    """)))

"The standard types whose fields or elements are all of their state."
const PlainData = Union{Number,AbstractChar,String,Symbol,Nothing,Missing,Tuple,NamedTuple,Pair,Val,Some,Colon,UndefInitializer,
                        RoundingMode,CartesianIndex,AbstractRange,Array,BitArray,SubArray,Base.ReshapedArray,
                        LinearAlgebra.Adjoint,LinearAlgebra.Transpose,Base.RefValue,Core.Box,Dict,Set,Base.Pairs,Base.Generator,
                        Iterators.Filter,Iterators.Flatten,ComposedFunction,Base.Fix1,Base.Fix2,Base.Splat,Returns,
                        (VERSION >= v"1.11" ? (Memory,) : ())...}

is_plain_type(@nospecialize T::Type) = T <: PlainData && !(T <: Union{BigInt,BigFloat})

const OwnConstructible = Union{Tensor,BFloat16,Device,State,Layer,Chain,SkipConnection,Parallel,Optimizer}

"Forms of lowered code that do no more than their arguments tell."
const PLAIN_FORMS = (:call, :(=), :new, :splatnew, :isdefined, :static_parameter, :boundscheck)
const HINTS = (:meta, :inbounds, :loopinfo, :inline, :noinline, :code_coverage_effect)

"Whether code is `:standard`, this package's `:own`, or the `:user`'s, which includes other packages."
function author(home::Module)
    root = Base.moduleroot(home)
    root === Briki && return :own
    root === Main && return :user
    return nameof(root) in (:Core, :Base, :Compiler) || isdir(joinpath(Sys.STDLIB, String(nameof(root)))) ? :standard : :user
end
