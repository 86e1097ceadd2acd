@case "grid_sample follows NNlib's conventions" begin
    x, grid = reshape(collect(1.0:4), 2, 2, 1, 1), reshape([-3.0, -1, 0, -1, 1, -1, -1, 1, 0, 1, 3, 1], 2, 3, 2, 1)
    @test same(Briki.grid_sample(x, grid)::Array, reshape([0 3; 1.5 3.5; 2 0], 3, 2, 1, 1))
    @test same(Briki.grid_sample(on(x), grid; padding_mode = :border)::Tensor, reshape([1 3; 1.5 3.5; 2 4], 3, 2, 1, 1))
    image, theta = randn(5, 4, 2, 1), reshape([0.71 -0.23; 0.33 0.89; 0.097 -0.153], 3, 2, 1)
    @test same(Briki.affine_grid(theta, size(image))[:, 5, 1, 1], theta[:, :, 1]' * [1, -1, 1])
    loss(theta) = sum(abs2, Briki.grid_sample(image, Briki.affine_grid(theta, size(image))))
    @test same(gradient(loss, on(theta))[1], finite_differences(loss, theta); rtol = 1e-6)
end

@case "unfold and fold follow NNlib's conventions" begin
    x = reshape([100, 2, 3, 40, 5, 6, 700], 7, 1, 1)
    @test Briki.unfold(x, (3, 1, 1); pad = 1, stride = 2)[:, :, 1] == [0 100 2; 2 3 40; 40 5 6; 6 700 0]
    @test vec(Briki.fold(Briki.unfold(x, (3, 1, 1)), size(x), (3, 1, 1))) == [100, 4, 9, 120, 15, 12, 700]
    image, weight, options = randn(6, 5, 2, 1), randn(3, 2, 2, 1), (; stride = (2, 1), pad = (1, 0, 0, 2))
    for flipped in (true, false)
        columns = Array(Briki.unfold(on(image), size(weight); flipped, options...))
        @test same(columns[:, :, 1] * vec(weight), vec(conv(image, flipped ? weight : weight[end:-1:1, end:-1:1, :, :]; options...)))
        other = randn(size(columns))
        @test dot(other, columns) ≈ dot(Briki.fold(other, size(image), size(weight); flipped, options...), image)
    end
    @test refuses(() -> Briki.fold(ones(5, 3, 2), size(x), (3, 1, 1)), :shape, "do not fit")
end

@case "a deformable convolution whose taps all move down is a shifted convolution" begin
    x, weight, bias, offset = randn(6, 5, 2, 1), randn(3, 2, 2, 4), randn(4), zeros(6, 4, 12, 1)
    offset[:, :, 1:2:end, :] .= 1
    moved = Briki.deform_conv(on(x), offset, weight, bias; mask = fill(2.0, 6, 4, 6, 1), pad = (1, 0))
    @test same(moved, conv(2x[:, 2:end, :, :], weight, bias; pad = (1, 1, 0, 1)))
end

@case "boxes" begin
    boxes, scores = Float32[0 0 8; 0 0 8; 4 4 9; 4 5 9], Float32[0.5, 0.9, 0.7]
    @test same(Briki.box_iou(boxes, boxes[:, 1:2]), Float32[1 0.8; 0.8 1; 0 0])
    @test Array(Briki.nms(on(boxes), scores, 0.5)::Tensor) == [2, 3] && Briki.nms(boxes, scores, 0.5; groups = [1, 2, 1]) == [2, 3, 1]
    ramp = [Float64(i - 1 + 10n) for i in 1:6, j in 1:4, c in 1:1, n in 1:2]
    @test same(Briki.roi_align(on(ramp), reshape([2.0, 0, 0, 4, 2], 5, 1), (2, 1)), reshape([21.0, 23], 2, 1, 1, 1))
end

@case "findall and unique agree with Base" begin
    mask, numbers, columns = rand(Bool, 9), [2, NaN, 0.0, -0.0, 2, NaN, -Inf, 0.0], rand(1:2, 2, 9)
    @test Array(findall(on(mask))::Tensor) == findall(mask)
    @test isequal(Array(unique(on(numbers))), unique(numbers)) && Array(unique(on(columns))) == unique(columns)
    @test Array(unique(on(columns); dims = 2)) == unique(columns; dims = 2)
    @test Array(unique(on(1.0columns); dims = 2)) == unique(1.0columns; dims = 2)
end
