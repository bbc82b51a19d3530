// What hiprtc was given. It travels in an extra section of the code object, so that it reaches the
// loader through any cache and from any process.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "elf_file.h"

namespace vgpu {

struct Recipe {
  struct File {
    std::string name, text;
  };
  File source;
  std::vector<File> headers;
  std::vector<std::string> options;

  static constexpr uint32_t SECTION_TYPE = SHT_LOUSER + 0x76677075;

  // Strings that end in NUL: the number of headers, each file's name and text, then the options.
  std::string encode() const {
    std::string bytes = std::to_string(headers.size()) + '\0';
    bytes += source.name + '\0' + source.text + '\0';
    for (const File& header : headers) bytes += header.name + '\0' + header.text + '\0';
    for (const std::string& option : options) bytes += option + '\0';
    return bytes;
  }

  static Recipe decode(std::string_view bytes) {
    const auto next = [&] {
      std::string text(bytes.data());
      bytes.remove_prefix(text.size() + 1);
      return text;
    };
    Recipe recipe;
    recipe.headers.resize(std::stoul(next()));
    recipe.source = {next(), next()};
    for (File& header : recipe.headers) header = {next(), next()};
    while (!bytes.empty()) recipe.options.push_back(next());
    return recipe;
  }

  // Appends the section, and a new table of sections that lists it.
  std::string attach_to(std::string code) const {
    Elf64_Ehdr header = ElfFile(code).header();
    std::vector<Elf64_Shdr> sections = ElfFile(code).sections();
    const std::string bytes = encode();
    sections.push_back({0, SECTION_TYPE, 0, 0, code.size(), bytes.size(), 0, 0, 1, 0});
    code += bytes;
    code.resize((code.size() + 7) / 8 * 8);
    header.e_shoff = code.size();
    header.e_shnum = sections.size();
    code.append(reinterpret_cast<const char*>(sections.data()),
                sections.size() * sizeof sections[0]);
    std::memcpy(code.data(), &header, sizeof header);
    return code;
  }

  static std::optional<Recipe> attached_to(const ElfFile& code) {
    for (const Elf64_Shdr& section : code.sections()) {
      if (section.sh_type == SECTION_TYPE) return decode(code.contents(section));
    }
    return std::nullopt;
  }
};

}  // namespace vgpu
