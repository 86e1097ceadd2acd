@case "arrays of every type come back unchanged" begin
    for T in (Float32, Float64, Float16, Int64, Int32, Int16, Int8, UInt16, UInt8, Bool), dims in ((), (3,), (2, 0), (4, 3, 2))
        array = rand(T, dims)
        tensor = on(array)
        @test eltype(tensor) === T && size(tensor) === dims && ndims(tensor) == length(dims) && length(tensor) == length(array)
        @test Array(tensor) == array && Array(tensor) isa Array{T,length(dims)} && device(tensor) == DEVICE
    end
    @test Array(Tensor(1:3)) == [1, 2, 3] && Array(Tensor(trues(2))) == [true, true] && Array(Tensor(UInt32[7])) == [7]
    @test Array(Tensor([1 2; 3 4]')) == [1 3; 2 4]
    @test Array(Briki.cast(Briki.BFloat16, on([1.0, 257.0]))) == Float32[1, 256]
    @test Matrix(on([1 2])) == [1 2] && Vector{Float64}(on([1])) isa Vector{Float64} && Float32(on([2.5])) === 2.5f0
    @test refuses(() -> Tensor([1im]), :type, "Complex")
    @test refuses(() -> Tensor(zeros(ntuple(_ -> 1, 9))), :shape, "0 to 8")
    @test refuses(() -> device("abacus"), :argument, "abacus")
end

@case "narrow integers wrap, widen and compare as Julia's do" begin
    types = (Int8, UInt8, Int16, UInt16)
    for A in types, B in types
        a, b = A[typemin(A), typemax(A), 3], B[typemax(B), 2, typemin(B)]
        total = Array(on(a) .+ on(b))
        @test total == a .+ b && eltype(total) === promote_type(A, B)
        @test Array(on(a) .< on(b)) == (a .< b) && Array(on(a) .* 300) == a .* 300
    end
end

@case "every elementwise op has a function" begin
    for (op, arity) in Briki.ELEMENTWISE_OPS
        name = Briki.base_name(op)
        f = name === nothing ? getfield(Briki, Symbol(op)) : getfield(Base, name)
        arrays = (occursin("bitwise", op) ? ([5, 6], [3, 12]) : op == "logical_not" ? ([true, false],) : ([0.25, 0.75], [0.5, 0.125]))[1:arity]
        expected = Array(Briki.call(op, on.(arrays)...))
        @test Array(f.(on.(arrays)...)) == expected && f.(arrays...) ≈ expected && f(first.(arrays)...) ≈ expected[1]
    end
    @test Briki.erf(0.5) ≈ 0.5204998778130465 && Briki.xlogy(2, 0.5) ≈ 2log(0.5)
end

@case "on the CPU a tensor shares an array's memory, and keeps it alive" begin
    array = zeros(Float32, 4, 3)
    tensor, column = Tensor(array), Tensor(view(array, 4:-2:1, 2))
    array[2, 2] = 5
    tensor .+= 1
    @test Array(column) == [1, 6] && array[1, 1] == 1
    @test Briki.borrow(pointer, tensor) == pointer(array)
    orphan = Tensor(fill(7.0, 1000, 100))
    GC.gc()
    @test only(sum(orphan)) == 700_000
    vector = [1.0, 2.0]
    @test only(sum(on([1.0, 1.0]) + vector)) == 5 && length(push!(vector, 3)) == 3
end

@case "a shared array is let go with its last tensor" begin
    GC.gc()
    before = length(Briki.ENTRUSTED)
    tensor = Tensor(ones(2, 2))
    part = view(tensor, :, 1)
    free!(tensor)
    @test length(Briki.ENTRUSTED) == before + 1 && Array(part) == [1, 1]
    free!(part)
    @test refuses(() -> Tensor(zeros(ntuple(_ -> 1, 9))), :shape)
    GC.gc()
    @test length(Briki.ENTRUSTED) <= before
end

@case "free! is harmless twice, and use after it throws" begin
    tensor = on([1.0])
    free!(tensor)
    free!(tensor)
    @test refuses(() -> tensor .+ 1, :argument, "freed") && refuses(() -> size(tensor), :argument, "freed")
    @test repr(tensor) == "freed Tensor"
end

@case "show" begin
    @test repr("text/plain", on(Float32[1 2 3; 4 5 6])) == "2×3 Float32 Tensor on $DEVICE:\n 1.0  2.0  3.0\n 4.0  5.0  6.0"
    @test repr(on([1, 2])) == "Tensor([1, 2])" && repr(sum(on([1.5]))) == "Tensor(1.5)"
    @test repr(zeros(device("meta"), 2, 3)) == "2×3 Float32 Tensor on meta"
end

@case "arithmetic follows the rules for arrays" begin
    a, b, c, v = randn(2, 3), randn(2, 3), randn(3, 4), randn(3)
    @test same(on(a) + on(b), a + b) && same(a - on(b), a - b) && same(-on(a), -a) && same(2 * on(a) / 4, a / 2)
    @test same(on(a) * on(c), product(a, c)) && same(a * on(v), vec(product(a, v))) && same(on(v) * on(v)', v .* v')
    @test same(dot(on(a), b), sum(a .* b)) && same(norm(on(a)), sqrt(sum(abs2, a)))
    @test same(tril(on(c), 1), tril(c, 1)) && same(triu(on(c), -1), triu(c, -1))
    @test same(sqrt(sum(abs2, on(a)))^3 + 1, sqrt(sum(abs2, a))^3 + 1) && sum(abs, on(a)) > 0
    @test same(batched_mul(on(cat(a, b; dims = 3)), c), cat(product(a, c), product(b, c); dims = 3))
    @test on(a) == a && on(a) != on(b) && on(a) ≈ a .+ 1e-13 && eltype(on(Float32[1]) * 0.5) === Float32
    @test refuses(() -> on(a) + 1, :shape, "dot") && refuses(() -> on(a) + on(a[:, 1]), :shape) && refuses(() -> exp(on(a)), :shape, "dot")
    @test refuses(() -> on(a) * on(b), :shape)
end

@case "dot-broadcasts" begin
    a, row, column = rand(2, 3) .+ 0.1, randn(1, 3), randn(2)
    x = on(a)
    @test same((@. 2x^2 - row / (1 + exp(x)) * column), @. 2a^2 - row / (1 + exp(a)) * column)
    for f in (abs, abs2, inv, sqrt, log, log1p, expm1, sin, cos, tanh, floor, round, sign, -)
        @test same(f.(x), broadcast(f, a))
    end
    for f in (max, min, atan, mod, rem, div, fld, ^, <, >=, ==, !=)
        @test same(f.(x, -0.3), broadcast(f, a, -0.3)) && same(f.(0.7, x), broadcast(f, 0.7, a))
    end
    bump(z) = ifelse(z > 0.5, clamp(z, 0, 0.8), z * sigmoid(z))
    @test same(bump.(x), @. ifelse(a > 0.5, min(a, 0.8), a / (1 + exp(-a))))
    @test eltype(Float32.(x)) === Float32 && eltype(.!(x .> 1)) === Bool
    @test same(fill!(identity.(x), 0), zero(a)) && same(x, a)
    x .= x .* column
    host = zeros(2, 3)
    host .= x .+ 1
    @test same(host, a .* column .+ 1)
    @test refuses(() -> (z -> z > 0 ? z : 0).(x), :unsupported, "ifelse") && refuses(() -> cbrt.(x), :unsupported, "cbrt")
    @test refuses(() -> x .+ ones(3), :shape)
end

@case "reductions count dimensions from 1" begin
    a = randn(2, 3, 4)
    x = on(a)
    for f in (sum, prod, maximum, minimum), dims in (:, 1, 3, (1, 3), 4)
        @test same(f(x; dims), f(a; dims))
    end
    @test same(Briki.mean(x; dims = 2), average(a; dims = 2)) && same(Briki.var(x), sum(abs2, a .- average(a)) / 23)
    @test same(count(x .> 0), count(>(0), a)) && any(>(0), x) === true && all(x .> 0) === false
    @test argmax(x)[] == argmax(vec(a)) && same(argmin(x; dims = 2), getindex.(argmin(a; dims = 2), 2))
    @test same(cumsum(x; dims = 2), cumsum(a; dims = 2)) && same(sort(x; dims = 3, rev = true), sort(a; dims = 3, rev = true))
    @test same(sortperm(vec(x)), sortperm(vec(a)))
    @test refuses(() -> sum(x; dims = 0), :argument, "dimension 0")
end

@case "shapes" begin
    a = randn(2, 3, 4)
    x, m = on(a), a[:, :, 1]
    @test same(reshape(x, :, 8), reshape(a, :, 8)) && same(vec(x), vec(a)) && same(flatten(x), reshape(a, 6, 4))
    @test same(permutedims(x, (3, 1, 2)), permutedims(a, (3, 1, 2))) && same(on(m)', m') && strides(on(m)') == (2, 1)
    @test same(vcat(x, a), vcat(a, a)) && same([m on(m)], [m m]) && same(cat(x, x; dims = 4), cat(a, a; dims = 4))
    @test same(hcat(on([1, 2]), on([3, 4])), [1 3; 2 4])
    @test same(stack([x, 2x]), stack([a, 2a])) && same(stack([x, 2x]; dims = 2), stack([a, 2a]; dims = 2))
    @test same(reverse(x; dims = 2), reverse(a; dims = 2)) && same(circshift(x, (1, -1)), circshift(a, (1, -1)))
    @test same(repeat(x, 2, 3), repeat(a, 2, 3)) && same(dropdims(sum(x; dims = 2); dims = 2), dropdims(sum(a; dims = 2); dims = 2))
    @test refuses(() -> reshape(x, 5, 5), :shape) && refuses(() -> dropdims(x; dims = 1), :shape)
end

@case "blocks are joined as arrays are" begin
    a, row = randn(2, 3), randn(1, 5)
    for join in (x -> [x x; x 2x], x -> [a a; a x], x -> [x a; row 1], x -> [1; 2.5; vec(x)], x -> [a a x], x -> [x;;; a],
                 x -> [x; a;; 2x; x], x -> [x a;;; a 2x], x -> [x; x;; a; a;;; [a a; a a]], x -> [sum(x) 0; 0 1], x -> cat(a, a, x; dims = 3))
        @test same(join(on(a))::Tensor, join(a))
    end
    @test gradient(x -> sum([x 2x; x x]) + sum([x; x;; x; x]), a)[1] == fill(9, 2, 3)
    @test refuses(() -> [a a a a on(a)], :unsupported, "first 4") && refuses(() -> [on(a); "text"], :unsupported)
end

@case "integers widen as in Julia" begin
    bytes, flags = UInt8[255, 0], [true, true]
    for f in (x -> x .+ 1, x -> x .- 2, x -> 2x, x -> x + x, x -> x .== 511, x -> clamp.(x, -1, 300), x -> [x; 300], x -> -x), array in (bytes, flags)
        @test Array(f(on(array))) == f(array) && eltype(f(on(array))) === eltype(f(array))
    end
    @test Array(ifelse.(on([true, false]), on(bytes), -1)) == [255, -1] && Briki.mean(on([1, 2]) .== 1)[] === 0.5
end

@case "a 0-dimensional tensor serves as a number" begin
    loss = sum(on([1.257]))
    @test push!(Float32[], loss) == [1.257f0] && round(loss; digits = 2) === 1.26 && isfinite(loss) && !isnan(loss)
end

@case "indexing" begin
    a = randn(4, 3, 5)
    x = on(a)
    for indices in ((2, 3, 4), (7,), (:, 2, :), (1:2:4, :, 5), ([4, 1], 2, [5, 5, 1]), (4:-1:1, :, 1), (2:1, :, :), (a .> 0,),
                    (:, [true, false, true], 1, 1), (CartesianIndex(1, 2, 3),), (3:9,))
        @test same(x[indices...], getindex(a, indices...))
    end
    @test x[end, end, end][] == a[end] && same(x[:, on([3, 1]), 2], a[:, [3, 1], 2])
    for (value, indices) in ((1.5, (2, 3, 4)), (randn(4, 5), (:, 2, :)), (randn(2, 5), ([4, 1], 3, :)), (2.5, (17,)))
        x[indices...] = value
        a[indices...] = value
    end
    x[1:2, :, 1] .= 0
    a[1:2, :, 1] .= 0
    x[:, 1, 1] .+= 1
    a[:, 1, 1] .+= 1
    fill!(x[:, :, 2], 9) # a copy
    @test same(x, a)
    @test thrown(() -> x[0, 1, 1]) isa BoundsError
    @test thrown(() -> x[:, 2:4, 1]) isa BoundsError
    @test thrown(() -> x[1, 1]) isa BoundsError
    @test refuses(() -> x[[1, 2], 1, 1] .= 0, :unsupported) && refuses(() -> Array(x[on([0]), 1, 1]), :index)
end

@case "factories and the random generator" begin
    @test same(zeros(DEVICE, 2, 3), zeros(2, 3)) && eltype(ones(DEVICE, Int32, (2,))) === Int32 && size(similar(on([1]), 2, 5)) == (2, 5)
    Briki.seed!(5)
    first_draw, saved = Array(randn(DEVICE, Float64, 100)), Briki.random_state()
    second_draw = Array(rand(DEVICE, 100))
    Briki.seed!(saved...)
    @test Array(rand(DEVICE, 100)) == second_draw && all(0 .<= second_draw .< 1)
    Briki.seed!(5)
    @test Array(randn(DEVICE, Float64, 100)) == first_draw
end

@case "any op by name" begin
    values, positions = Briki.call_outputs("topk", 2, on([1.0, 5.0, 3.0]); k = 2)
    @test Array(values) == [5, 3] && Array(positions) == [1, 2]
    @test Array(Briki.call!("add", values, [1.0, 2.0]; alpha = 2)) == [7, 7]
    @test occursin("\"topk\"", Briki.describe_ops()) && occursin("\"cpu\"", Briki.describe_devices())
    @test refuses(() -> Briki.call("nonesuch"), :argument, "nonesuch") && refuses(() -> Briki.call("relu", "text"), :type, "String")
    @test refuses(() -> Briki.call("relu", values; colour = 1), :argument, "colour")
end
