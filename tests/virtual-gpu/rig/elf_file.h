// Reads 64-bit ELF files: the GPU's code objects, and the same kernels built for the host.
#pragma once

#include <elf.h>

#include <cstring>
#include <string>
#include <string_view>
#include <vector>

namespace vgpu {

class ElfFile {
 public:
  struct Symbol {
    std::string name;
    uint64_t offset, bytes;
    bool is_object, is_zeroed;
  };

  explicit ElfFile(std::string_view bytes) : bytes_(bytes) {}

  Elf64_Ehdr header() const { return table<Elf64_Ehdr>(0, 1)[0]; }

  std::vector<Elf64_Phdr> segments() const {
    return table<Elf64_Phdr>(header().e_phoff, header().e_phnum);
  }

  std::vector<Elf64_Shdr> sections() const {
    return table<Elf64_Shdr>(header().e_shoff, header().e_shnum);
  }

  std::string_view contents(const Elf64_Shdr& section) const {
    return bytes_.substr(section.sh_offset, section.sh_size);
  }

  // The defined symbols of SHT_SYMTAB or SHT_DYNSYM.
  std::vector<Symbol> symbols(uint32_t table_type) const {
    const auto all = sections();
    std::vector<Symbol> found;
    for (const Elf64_Shdr& section : all) {
      if (section.sh_type != table_type) continue;
      const char* names = contents(all[section.sh_link]).data();
      for (const auto& symbol :
           table<Elf64_Sym>(section.sh_offset, section.sh_size / sizeof(Elf64_Sym))) {
        if (symbol.st_shndx == SHN_UNDEF || symbol.st_shndx >= all.size()) continue;
        found.push_back({names + symbol.st_name, symbol.st_value, symbol.st_size,
                         ELF64_ST_TYPE(symbol.st_info) == STT_OBJECT,
                         all[symbol.st_shndx].sh_type == SHT_NOBITS});
      }
    }
    return found;
  }

 private:
  template <class Entry>
  std::vector<Entry> table(size_t offset, size_t count) const {
    std::vector<Entry> entries(count);
    bytes_.copy(reinterpret_cast<char*>(entries.data()), count * sizeof(Entry), offset);
    return entries;
  }

  std::string_view bytes_;
};

}  // namespace vgpu
