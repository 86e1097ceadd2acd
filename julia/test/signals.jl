@case "Fourier transforms have FFTW's conventions" begin
    basis(n) = [cispi(-2 * j * k / n) for j in 0:n-1, k in 0:n-1]
    x, z = randn(5, 4), randn(ComplexF64, 5, 4)
    @test Briki.fft(z)::Array ≈ basis(5) * z * basis(4) && Array(Briki.fft(on(z), 2)) ≈ z * basis(4)
    @test Briki.ifft(Briki.fft(z, 1), 1) ≈ z && Briki.rfft(x) ≈ (basis(5) * x * basis(4))[1:3, :]
    @test Briki.irfft(Briki.rfft(x), 5) ≈ x && Briki.irfft(Briki.rfft(x, (2, 1)), 4, (2, 1)) ≈ x
    @test Briki.fftshift(x, 1) == circshift(x, (2, 0)) && Briki.ifftshift(z) == circshift(z, (3, 2))
    @test Briki.fftfreq(4, 8) == [0, 2, -4, -2] && Briki.rfftfreq(4) == [0, 0.25, 0.5]
    @test refuses(() -> Briki.irfft(z, 5), :shape, "3 frequencies")
end

@case "complex tensors do what complex arrays do" begin
    a, b = randn(ComplexF64, 3, 2), randn(ComplexF64, 3, 2)
    for f in ((z, w) -> z .* conj.(w) ./ (w .+ 2im) .- z .^ 2, (z, w) -> abs2.(z) .+ angle.(w) .* abs.(z), (z, w) -> z' * w,
              (z, w) -> complex.(real(z), imag.(w)) .* cis.(real.(w)), (z, w) -> (1 + im) * z[2:3, :], (z, w) -> float.(z))
        @test Array(f(on(a), on(b))) ≈ f(a, b)
    end
    @test only(dot(on(a), on(b))) ≈ dot(a, b) && only(Briki.mean(on(a))) ≈ sum(a) / 6
    @test eltype(Tensor(ComplexF32[1])) === ComplexF32 && refuses(() -> maximum(on(a)), :type, "complex")
    @test gradient(z -> sum(abs2.(Briki.fft(z))), a)[1] ≈ 12a
end

@case "einsum names Julia's dimensions" begin
    a, b = randn(2, 3, 4), randn(3, 5)
    expected = stack(a[:, :, i] * b for i in 1:4)
    @test Briki.einsum("ijb,jk->ikb", a, b) ≈ expected && Array(Briki.einsum("ij..., jk", on(a), b)) ≈ expected
    @test Briki.einsum("ii->i", b[:, 1:3]) == diag(b)
end

@case "recurrent layers and cells follow their equations" begin
    logistic(v) = 1 / (1 + exp(-v))
    x, h0, c0 = randn(3, 4, 2), randn(5), randn(5, 2)
    lstm = LSTM(3 => 5; return_state = true) |> f64 |> DEVICE
    h, c, steps = repeat(h0, 1, 2), c0, []
    for t in 1:4
        all = Array(lstm.weight_ih_l0)' * x[:, t, :] + Array(lstm.weight_hh_l0)' * h .+ Array(lstm.bias_ih_l0 + lstm.bias_hh_l0)
        c = logistic.(all[6:10, :]) .* c + logistic.(all[1:5, :]) .* tanh.(all[11:15, :])
        h = logistic.(all[16:20, :]) .* tanh.(c)
        push!(steps, h)
    end
    y, last = lstm(x, (h0, c0))
    @test same(y, stack(steps; dims = 2)) && same(last[1], h) && same(last[2], c)
    cell = Briki.load!(LSTMCell(3 => 5) |> f64 |> DEVICE, Briki.state(lstm))
    @test same(cell(x[:, 1, :], (h0, c0))[1], steps[1]) && size(cell(x[:, 1, 1])[2][2]) == (5,)
    rnn = RNNCell(3 => 5, relu; bias = false) |> f64 |> DEVICE
    @test same(rnn(x[:, 1, :], c0)[1], max.(Array(rnn.weight_ih_l0)' * x[:, 1, :] + Array(rnn.weight_hh_l0)' * c0, 0))
    model = Chain(GRU(3 => 5; num_layers = 2, bidirectional = true), Dense(10 => 1)) |> f64 |> DEVICE
    backward!(sum(model(x)))
    @test size(model(x)) == (1, 4, 2) && count(each -> Briki.grad(each) !== nothing, parameters(model)) == 18
    @test refuses(() -> lstm(x, c0), :type, "(h, c)")
end
