#!/usr/bin/env bash
# Builds the release archive, which needs neither Rust nor the checkout, and prints its path.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")

name=$(./run-qemu.sh --version | tr ' ' -)-x86_64-linux
top=$target/archive/$name
rm -rf "$top"
install -D "$target/release/bareperf" "$top/bin/bareperf"
while read -r shell file; do
    "$top/bin/bareperf" completions "$shell" | install -D -m644 /dev/stdin "$top/share/$file"
done <<'END'
bash bash-completion/completions/bareperf
zsh zsh/site-functions/_bareperf
fish fish/vendor_completions.d/bareperf.fish
END
mkdir -p "$top/share/doc/bareperf"
cp -r README.md LICENSE* docs "$top/share/doc/bareperf"

tar -C "$target/archive" --sort=name --owner=0 --group=0 --numeric-owner -czf "$top.tar.gz" "$name"
rm -r "$top"
echo "$top.tar.gz"
