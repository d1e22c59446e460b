// Runs a small model through every kernel table that this processor has. It needs no Python, so it also runs
// under an emulator and under sanitizers.
//
// The conformance suite ties the portable kernels to the NumPy reference; this ties the others to the portable ones.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "attention_cases.h"
#include "lattice.h"
#include "matmul_cases.h"
#include "program.h"

namespace llmsrv {
extern const Kernels kernels_bf16model, kernels_evexvnni;  // only this program has them
}

using namespace llmsrv;

namespace {

constexpr int kWidth = 256, kVocabulary = 70, kHeadSize = 64, kKvHeads = 2, kTokens = 270;
constexpr DeltaShape kState{1, 2, kHeadSize, kHeadSize, 4};

// An emulator runs the portable kernels very slowly, and only has to show that an old processor has their instructions.
constexpr int kEmulatedStride = 8;  // F16, Q5_K and a lattice type, each with another type of KV

// Of the bits that AVX2, AVX-512 and NEON all give. When it changes, raise KERNEL_VERSION in backend.py too.
constexpr uint64_t kDigest = 8860259387996047756U;
constexpr uint64_t kAttentionDigest = 4468001833423213084U;

int passed = 0, failed = 0;

void check(bool holds, const std::string& what) {
  ++(holds ? passed : failed);
  if (!holds) std::printf("FAILED %s\n", what.c_str());
}

// Where a block of the file has the top byte of each of its scales.
std::vector<size_t> scale_bytes(WeightType type) {
  switch (type) {
    case WeightType::Q6_K: return {209};
    case WeightType::Q2_K: return {81, 83};
    case WeightType::Q3_K: return {109};
    default: return form_of(type).has_minimum() ? std::vector<size_t>{1, 3} : std::vector<size_t>{1};
  }
}

int scale_exponent(Form form) {
  const int bits = form.codebook == Codebook::InHeader ? 8 : form.dot_bits();
  return form.quantized() ? std::max(0, 12 - bits - (form.is_super() ? 6 : 0)) : 10;
}

// Random bytes, except that every float in them is given a small exponent.
Matrix& random_matrix(Program& program, std::mt19937& random, WeightType type, int rows) {
  const size_t row_bytes = source_row_bytes(type, kWidth);
  std::vector<uint8_t> bytes(rows * row_bytes);
  std::ranges::generate(bytes, [&] { return static_cast<uint8_t>(random()); });
  const size_t unit = type == WeightType::NVFP4 ? row_bytes : source_block(type).bytes;
  for (size_t at = 0; at < bytes.size(); at += unit) {
    const auto tame = [&](size_t top_byte, int keep, int set) {
      bytes[at + top_byte] = (bytes[at + top_byte] & keep) | set;
    };
    if (type == WeightType::F32 || type == WeightType::BF16) {
      tame(unit - 1, 0x80, 0x3C);
    } else if (type == WeightType::NVFP4) {
      tame(unit - 1, 0x80, 0x38);
    } else if (type == WeightType::MXFP4) {
      tame(0, 1, 120);
    } else {
      const int exponent = scale_exponent(form_of(type));
      for (const size_t top_byte : scale_bytes(type))
        tame(top_byte, exponent || type <= WeightType::Q6_K ? 0x83 : 0x80, exponent << 2);
    }
  }
  std::vector<uint8_t> lattice(lattice_bytes(type));
  for (size_t at = 0; at < lattice.size(); ++at)
    lattice[at] = at < 16 ? 2 + at * 59 % 125 : at * at % 61 & (type < WeightType::IQ3_XXS ? 0x33 : 7);
  Matrix& matrix = program.new_matrix(type, rows, kWidth, lattice);
  program.pack(matrix, 0, bytes.data(), rows, row_bytes);
  return matrix;
}

void build(Program& program, WeightType type, const Rotation& rotation) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the digest needs these weights
  const auto buffer = [&](int width, bool selected = false) -> Buffer& {
    return program.new_buffer(width, true, selected);
  };
  const auto matrix = [&](int rows) { return Affine{&random_matrix(program, random, type, rows), nullptr}; };
  const auto plain = [&](const Buffer& out) { return Projection{matrix(out.width()), {}, nullptr, &out, true}; };
  // With equal gains, Q4_0's rows would lie halfway between two activation codes, where the last bit decides.
  std::vector<float> gains(kWidth);
  std::ranges::generate(gains, [&] { return 0.5F + static_cast<float>(random() % 4096) / 4096; });
  const int kv_width = kKvHeads * kHeadSize;
  const Buffer &x = buffer(kWidth), &h = buffer(kWidth), &q = buffer(kWidth), &k = buffer(kv_width),
               &v = buffer(kv_width);
  const Buffer &rope_q = buffer(kWidth), &rope_k = buffer(kv_width), &seen = buffer(kWidth), &mixed = buffer(kWidth);
  const Buffer &selected_x = buffer(kWidth, true), &logits = buffer(kVocabulary, true);

  program.look_up(*matrix(kVocabulary).matrix, Lookup::Token, x);
  program.norm(x, {kWidth, program.keep_vector(gains, kWidth), 1e-5F}, h);
  program.project(h, {plain(q), plain(k), plain(v)});
  program.rope(q, rotation, kHeadSize, rope_q);
  program.rope(k, rotation, kHeadSize, rope_k);
  const bool hybrid = type > WeightType::Q6_K;
  program.remember(rope_k, &v, 0);
  program.attend(rope_q, 0, {0.125F, hybrid ? 5.0F : 0.0F, nullptr, true, std::nullopt}, seen);
  if (hybrid) {
    const Buffer &rates = buffer(kState.value_heads), &recalled = buffer(kWidth / 2), &both = buffer(kWidth),
                 &half = buffer(kWidth / 2), &centred = buffer(kWidth);
    const float* vector = program.keep_vector(gains, kWidth);
    std::vector<float> taps(size_t{kState.taps} * kWidth, 0.5F), falling(kWidth, -0.5F);
    program.project(h, {plain(rates)});
    program.gated_delta(
        h, rates, rates, 0,
        {program.keep_vector(taps, kState.taps * kWidth), program.keep_vector(falling, kWidth), vector, 1e-6F, false},
        recalled);
    program.columns(seen, 0, half);
    program.join(recalled, half, both);
    program.norm(both, {kHeadSize, vector, 1e-5F, true, vector}, centred);
    const Expert expert{matrix(kWidth), matrix(kWidth), matrix(kWidth)};
    const auto function = static_cast<Activation>(static_cast<int>(type) % 5);
    program.mix_experts(centred, rates, {expert, {expert.up, expert.down, *expert.gate}}, {2, function, true, nullptr},
                        mixed);
  } else {
    program.project(seen, {{matrix(kWidth), matrix(kWidth), &x, &mixed, true}});
  }
  program.select(mixed, selected_x);
  program.project(selected_x, {plain(logits)});
  program.finish_with_logits(logits, selected_x);
}

// Every position's logits, then those of one more token after a shift. Each row's best logits and total follow it.
std::vector<float> run(const Kernels& kernels, WeightType type, KvType kv, int threads,
                       const std::vector<int>& chunks) {
  Rotation rotation;
  for (int i = 0; i < kHeadSize / 2; ++i) rotation.frequencies.push_back(std::ldexp(1.0, -i / 2));
  std::vector<int> pages(ceil_div(kTokens, kPageTokens));
  std::iota(pages.begin(), pages.end(), 0);
  Program program(kernels, threads,
                  {{{kKvHeads, kHeadSize, 0, rotation}}, {kState}, static_cast<int>(pages.size()), 0, 1, kv, kv});
  build(program, type, rotation);

  std::vector<float> found;
  const auto step = [&](int position, int length, std::vector<Move> moves) {
    Batch batch{{}, {{position, length, pages}}, {}, std::move(moves), {}, {}};
    for (int row = 0; row < length; ++row) {
      batch.tokens.push_back((position + row) * 37 % kVocabulary);
      batch.logits_requests.push_back({row, 0, {}, 3});
    }
    for (const Scores& scores : program.step(batch).scores) {
      found.insert(found.end(), scores.all_logits.begin(), scores.all_logits.end());
      found.insert(found.end(), scores.report.logits.begin(), scores.report.logits.end());
      found.push_back(static_cast<float>(scores.log_sum_exp - std::log(kVocabulary)));
    }
  };
  for (int position = 0, turn = 0; position < kTokens; ++turn) {
    const int length = std::min(chunks[turn % chunks.size()], kTokens - position);
    step(position, length, {});
    position += length;
  }
  step(40, 1, {{23, 3, 37, -20}});
  return found;
}

double relative_error(const std::vector<float>& got, const std::vector<float>& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(got.at(i) - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

// Three tokens of a Mamba-2 head, against the formula in doubles. Gives the results.
std::vector<float> check_mamba(const Kernels& kernels) {
  constexpr int kColumns = 6;
  constexpr int kSize = 48;
  std::vector<float> inputs(kColumns + 2 * kSize), state(size_t{kColumns} * kSize), found, expected;
  std::vector<double> exact(state.size());
  for (int step = 0; step < 3; ++step) {
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = static_cast<float>((i * 37 + step * 11) % 29) / 7 - 2;
    float out[kColumns];
    const MambaToken token{inputs.data(), &inputs[kColumns], &inputs[kColumns + kSize], 0.3F, 0.8F, 1.5F, out};
    kernels.mamba_step(token, kColumns, kSize, state.data());
    for (int column = 0; column < kColumns; ++column) {
      double sum = token.skip * token.x[column];
      for (int i = 0; i < kSize; ++i) {
        double& own = exact[column * kSize + i];
        own = own * token.decay + double{token.step} * token.x[column] * token.b[i];
        sum += own * token.c[i];
      }
      found.push_back(out[column]);
      expected.push_back(static_cast<float>(sum));
    }
  }
  check(relative_error(found, expected) < 1e-5, std::string(kernels.name) + ": Mamba-2's scan");
  return found;
}

// The largest codes and factors of each K-quant, against the activations that make its 16-bit sums largest.
void check_largest_sums(const Kernels& kernels) {
  constexpr int kMany = 49;
  const auto value = [](int token, int column) {
    const bool counts = token % 4 < 2 || column % 4 / 2 == token % 2;
    return counts ? static_cast<float>(token / 4 % 2 ? -1 - token : 1 + token) : 0.0F;
  };
  for (const WeightType type :
       {WeightType::Q4_K, WeightType::Q5_K, WeightType::Q6_K, WeightType::Q2_K, WeightType::Q3_K}) {
    const size_t row_bytes = source_row_bytes(type, kWidth);
    std::vector<uint8_t> source(kStripRows * row_bytes);
    for (int row = 0; row < kStripRows; ++row) {
      uint8_t* block = &source[row * row_bytes];
      std::fill_n(block, row_bytes, row % 2 ? 0xFF : 0);
      if (type == WeightType::Q6_K) std::fill_n(block + 192, 16, row / 2 % 2 ? 0x7F : 0x80);
      for (const size_t top_byte : scale_bytes(type)) block[top_byte] = 0x20;
    }
    const StripTrial trial(kernels, type, kWidth, source, kMany, value);
    const std::string what =
        std::string(kernels.name) + ", largest sums of type " + std::to_string(static_cast<int>(type));
    check(relative_error(trial.product(kMany), trial.expected(kMany)) < 1e-2, what);
    check(trial.is_the_same_in_any_batch(kMany), what + ": same bits in any batch");
  }
}

// An odd width that ends within a run. The activations are exact in BF16 if `exact`. Gives the results.
std::vector<float> check_bf16(const Kernels& kernels, bool exact) {
  constexpr int kColumns = 291, kMany = 26;
  std::vector<uint8_t> source(size_t{2} * kStripRows * kColumns);
  for (size_t at = 0; at < source.size(); ++at) source[at] = at % 2 ? 0x3C | (at * at % 7 & 1) << 7 : at * at % 251;
  const auto value = [exact](int token, int column) {
    return static_cast<float>((token * 37 + column * column) % 255 - 127) / (exact ? 8.0F : 7.0F);
  };
  const StripTrial trial(kernels, WeightType::BF16, kColumns, source, kMany, value);
  const double error = relative_error(trial.product(kMany), trial.expected(kMany));
  const std::string what = std::string(kernels.name) + ", BF16";
  check(error < (exact || !kernels.bf16_matmul ? 1e-6 : 3e-3), what + ": off by " + std::to_string(error));
  check(trial.is_the_same_in_any_batch(kMany), what + ": same bits in any batch");
  return trial.product(kMany);
}

void compare_matmuls(const std::vector<const Kernels*>& tables) {
  const Kernels model = tables.back()->with("bf16model", kernels_bf16model);
  check_bf16(model, true);
  const std::vector<float> modelled = check_bf16(model, false);
  for (const Kernels* kernels : tables) {
    check_largest_sums(*kernels);
    check_bf16(*kernels, true);
    const bool same = check_bf16(*kernels, false) == modelled;
    if (std::string(kernels->name) == "avx512bf16") check(same, "avx512bf16: the same bits as the model");
  }
}

// Fastest first. AVX-512 VNNI can run the AVX-VNNI kernels too, in another encoding of the same instructions.
std::vector<const Kernels*> tables_under_test() {
  std::vector<const Kernels*> tables;
  for (const Kernels* const* table = supported_kernels(); *table; ++table) tables.push_back(*table);
#ifdef __x86_64__
  const auto has = [&](const std::string& name) { return std::ranges::count(tables, name, &Kernels::name) > 0; };
  if (has("avx512") && !has("avxvnni")) {
    static const Kernels twin = tables.end()[-2]->with("avxvnni (as EVEX)", kernels_evexvnni);
    tables.insert(tables.end() - 1, &twin);
  }
#endif
  return tables;
}

// The lattice types differ only before the kernels, so one stands for all.
WeightType type_under_test(int number) {
  return number == static_cast<int>(WeightType::Widened) ? WeightType::IQ2_XS : static_cast<WeightType>(number);
}

void compare_mamba(const std::vector<const Kernels*>& tables) {
  const std::vector<float> scanned = check_mamba(*tables.front());
  for (const Kernels* kernels : std::span(tables).subspan(1)) {
    const bool same = check_mamba(*kernels) == scanned;
    if (kernels != tables.back()) check(same, std::string(kernels->name) + ": the same scan as the fastest kernels");
  }
}

// Each type of KV in floats, and then F16 in integers.
void compare_attention(const std::vector<const Kernels*>& tables) {
  constexpr int kTypes = static_cast<int>(KvType::BF16) + 1;
  uint64_t digest = 0;
  for (int number = 0; number <= kTypes; ++number) {
    const bool in_integers = number == kTypes;
    const KvType type = in_integers ? KvType::F16 : static_cast<KvType>(number);
    const std::vector<float> portable = attend_one_tile(*tables.back(), type, false, 1);
    const std::vector<float> fastest = attend_one_tile(*tables.front(), type, in_integers, 1);
    for (const Kernels* kernels : tables) {
      const std::string what = std::string(kernels->name) + ", attention " + std::to_string(number);
      const std::vector<float> alone = attend_one_tile(*kernels, type, in_integers, 1);
      for (const int at_once : {3, in_integers ? 14 : kAttendRows}) {
        check(attend_one_tile(*kernels, type, in_integers, at_once) == alone, what + ": same bits in company");
      }
      const double error = relative_error(alone, portable);
      check(error < (in_integers ? 5e-4 : 1e-5), what + ": off by " + std::to_string(error));
      if (kernels != tables.back()) check(alone == fastest, what + ": same bits as the fastest kernels");
    }
    for (const float value : fastest) digest = digest * 1099511628211U + std::bit_cast<uint32_t>(value);
  }
  if (tables.size() > 1) check(digest == kAttentionDigest, "attention's digest is now " + std::to_string(digest));
}

void compare_models(const std::vector<const Kernels*>& tables, int stride) {
  uint64_t digest = 0;
  for (int number = 1 % stride; number <= static_cast<int>(WeightType::Widened); number += stride) {
    const WeightType type = type_under_test(number);
    const auto kv = static_cast<KvType>(number % 3);
    const std::vector<float> portable = run(*tables.back(), type, kv, 1, {kTokens});
    std::vector<float> fastest;
    for (const Kernels* kernels : tables) {
      // A table with a BF16 dot product is the next one for other types, and has bits of its own for this.
      if (kernels->bf16_matmul) continue;
      if (std::string(kernels->name) == "i8mm" && !form_of(type).quantized()) continue;  // likewise, it is NEON
      const std::string what = std::string(kernels->name) + ", weight type " + std::to_string(number);
      const std::vector<float> whole = kernels == tables.back() ? portable : run(*kernels, type, kv, 1, {kTokens});
      check(run(*kernels, type, kv, 3, {1, 2, 3, 4, 5, 6, 7, 8, 23, 40, 100}) == whole, what + ": same bits in chunks");
      if (kernels == tables.back()) continue;
      // Now and then, a difference in the last bit rounds an activation to the next code.
      const double error = relative_error(whole, portable);
      check(error < (form_of(type).quantized() ? 5e-3 : 5e-4), what + ": off by " + std::to_string(error));
      if (fastest.empty()) fastest = whole;
      check(whole == fastest, what + ": same bits as the fastest kernels");
    }
    for (const float value : fastest) digest = digest * 1099511628211U + std::bit_cast<uint32_t>(value);
  }
  if (tables.size() > 1) check(digest == kDigest, "the digest is now " + std::to_string(digest));
}

}  // namespace

// The first argument, if any, names the fastest kernels that the processor is expected to have. With a second, the
// small model is left out.
int main(int argc, char** argv) {  // NOLINT(misc-const-correctness): the standard fixes this signature
  const std::vector<const Kernels*> tables = tables_under_test();
  if (argc > 1) check(std::string(argv[1]) == tables.front()->name, std::string("dispatch to ") + argv[1]);

  compare_mamba(tables);
  compare_attention(tables);
  compare_matmuls(tables);

  if (argc < 3) compare_models(tables, argc > 1 && tables.size() == 1 ? kEmulatedStride : 1);
  for (const Kernels* kernels : tables) std::printf("ran the %s kernels\n", kernels->name);
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
