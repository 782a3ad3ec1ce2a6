#pragma once

#include <cstdint>
#include <string_view>

namespace lazyshard {

// Ranks compare these hashes, so they must not depend on the process, as std::hash may.
constexpr uint64_t mix(uint64_t seed, uint64_t value) {
  uint64_t bits = (seed + 0x9e3779b97f4a7c15ULL) * 0xbf58476d1ce4e5b9ULL ^ value;
  bits = (bits ^ (bits >> 31U)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 29U);
}

constexpr uint64_t hash_text(std::string_view text) {
  uint64_t hash = 0;
  for (const char letter : text) {
    hash = mix(hash, static_cast<unsigned char>(letter));
  }
  return hash;
}

}  // namespace lazyshard
