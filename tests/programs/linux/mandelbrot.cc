// An ordinary C++ program: OpenMP, exceptions, and a picture written to the file that its argument names.
#include <complex>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <vector>

namespace fractal {
[[gnu::noinline]] int escape(std::complex<double> point) {
    std::complex<double> z;
    for (int step = 0; step < 255; step++)
        if (std::norm(z = z * z + point) > 4)
            return step;
    if (point.imag() == 0)
        throw std::domain_error("on the axis");
    return 255;
}
}

int main(int argc, char **argv) {
    const int size = 64;
    std::vector<char> pixels(size * size);
    int thrown = 0;
#pragma omp parallel for num_threads(4) reduction(+ : thrown)
    for (int i = 0; i < size * size; i++) {
        try {
            pixels[i] = fractal::escape({i % size * 3.0 / size - 2, i / size * 3.0 / size - 1.5});
        } catch (const std::domain_error &) {
            thrown++;
        }
    }
    (std::ofstream(argv[1]) << "P5 64 64 255\n").write(pixels.data(), pixels.size());
    std::cout << thrown << " exceptions\n";
    return 3;
}
