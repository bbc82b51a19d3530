#include "loader.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "blit.h"
#include "control.h"
#include "fault.h"
#include "host_module.h"
#include "memory.h"
#include "simt.h"

namespace vgpu {
namespace {

struct Symbol {
  std::string name;
  char* address;
  size_t bytes;
  void* on_host = nullptr;  // A variable's twin in the host module.
};

struct Executable {
  hsa_agent_t gpu{};
  char* image = nullptr;
  std::vector<Symbol> symbols;
  std::optional<HostModule> host;  // HIP's own kernels have none.

  ~Executable() { release(image); }
};

struct Kernel {
  std::string name;
  Entry entry;
  std::shared_ptr<Executable> executable;
};

struct Loaded {
  std::mutex mutex;
  std::map<uint64_t, std::shared_ptr<Executable>> executables;  // By handle.
  std::map<uint64_t, Kernel> kernels;                           // By the address of the descriptor.
};

Loaded& loaded() {
  static Loaded& loaded = *new Loaded;
  return loaded;
}

std::shared_ptr<Executable> find_executable(hsa_executable_t handle) {
  std::lock_guard lock(loaded().mutex);
  return loaded().executables.at(handle.handle);
}

Kernel find_kernel(uint64_t descriptor) {
  std::lock_guard lock(loaded().mutex);
  const auto found = loaded().kernels.find(descriptor);
  if (found == loaded().kernels.end()) fault("a queued kernel's module has been unloaded");
  return found->second;
}

// The descriptor of kernel `name` is the symbol `name.kd`.
std::optional<std::string> kernel_name(const Symbol& symbol) {
  const size_t dot = symbol.name.rfind('.');
  if (dot == std::string::npos || symbol.name.substr(dot) != ".kd") return std::nullopt;
  return symbol.name.substr(0, dot);
}

char* load_image(hsa_agent_t gpu, std::string_view code) {
  const auto segments = ElfFile(code).segments();
  size_t bytes = 0;
  for (const Elf64_Phdr& segment : segments)
    bytes = std::max(bytes, segment.p_vaddr + segment.p_memsz);
  char* image = allocate(Region::Code, {gpu, PoolKind::Coarse}, bytes);
  for (const Elf64_Phdr& segment : segments) {
    if (image && segment.p_type == PT_LOAD) {
      code.copy(image + segment.p_vaddr, segment.p_filesz, segment.p_offset);
    }
  }
  return image;
}

// Constants are in read-only pages on the host, and never differ.
void update(void* to, const void* from, size_t bytes) {
  if (std::memcmp(to, from, bytes) != 0) std::memcpy(to, from, bytes);
}

}  // namespace

void dispatch(hsa_agent_t gpu, const hsa_kernel_dispatch_packet_t& packet) {
  const Kernel kernel = find_kernel(packet.kernel_object);
  const char* name = kernel.name.c_str();
  const Executable& executable = *kernel.executable;
  if (!executable.host) {
    if (run_blit_kernel(kernel.name, packet.kernarg_address)) return;
    fault("%s has no source: it was not compiled on the virtual GPU", name);
  }
  if (executable.gpu.handle != gpu.handle) fault("%s was loaded for another GPU", name);
  if (packet.grid_size_y != 1 || packet.grid_size_z != 1) fault("%s: only 1-D grids run", name);

  // All loads of one source share a host module, but each has its own variables.
  for (const Symbol& symbol : executable.symbols) {
    if (symbol.on_host) update(symbol.on_host, symbol.address, symbol.bytes);
  }
  // A kernel's descriptor starts with the size of its static shared memory.
  const uint32_t static_shared_bytes = *reinterpret_cast<const uint32_t*>(packet.kernel_object);
  run_grid({name, gpu, *executable.host, kernel.entry,
            static_cast<const char*>(packet.kernarg_address),
            packet.grid_size_x / packet.workgroup_size_x, packet.workgroup_size_x,
            packet.group_segment_size - static_shared_bytes});
  for (const Symbol& symbol : executable.symbols) {
    if (symbol.on_host) update(symbol.address, symbol.on_host, symbol.bytes);
  }
}

}  // namespace vgpu

using namespace vgpu;

uint64_t vgpu_live_modules() {
  std::lock_guard lock(loaded().mutex);
  return loaded().executables.size();
}

hsa_status_t hsa_code_object_reader_create_from_memory(const void* code, size_t bytes,
                                                       hsa_code_object_reader_t* reader) {
  return answer(reader, new std::string_view(static_cast<const char*>(code), bytes));
}

hsa_status_t hsa_code_object_reader_destroy(hsa_code_object_reader_t reader) {
  delete reinterpret_cast<std::string_view*>(reader.handle);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_create_alt(hsa_profile_t, hsa_default_float_rounding_mode_t,
                                       const char*, hsa_executable_t* handle) {
  static std::atomic<uint64_t> count;
  handle->handle = ++count;
  std::lock_guard lock(loaded().mutex);
  loaded().executables[handle->handle] = std::make_shared<Executable>();
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_load_agent_code_object(hsa_executable_t handle, hsa_agent_t gpu,
                                                   hsa_code_object_reader_t reader, const char*,
                                                   hsa_loaded_code_object_t*) {
  const std::string_view code = *reinterpret_cast<std::string_view*>(reader.handle);
  const ElfFile file(code);
  const auto executable = find_executable(handle);
  executable->gpu = gpu;
  executable->image = load_image(gpu, code);
  if (!executable->image) return HSA_STATUS_ERROR_OUT_OF_RESOURCES;

  std::vector<std::string> kernels;
  for (const ElfFile::Symbol& symbol : file.symbols(SHT_DYNSYM)) {
    if (!symbol.is_object) continue;
    executable->symbols.push_back({symbol.name, executable->image + symbol.offset, symbol.bytes});
    if (const auto name = kernel_name(executable->symbols.back())) kernels.push_back(*name);
  }
  auto& host = executable->host;
  if (const auto recipe = Recipe::attached_to(file)) host = load_host_module(*recipe, kernels);

  for (Symbol& symbol : executable->symbols) {
    if (const auto name = kernel_name(symbol)) {
      const Kernel kernel{*name, host ? host->entry(*name) : nullptr, executable};
      std::lock_guard lock(loaded().mutex);
      loaded().kernels[reinterpret_cast<uint64_t>(symbol.address)] = kernel;
    } else if (host) {
      symbol.on_host = host->variable(symbol.name);
    }
  }
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_freeze(hsa_executable_t, const char*) { return HSA_STATUS_SUCCESS; }

hsa_status_t hsa_executable_destroy(hsa_executable_t handle) {
  const auto executable = find_executable(handle);
  std::lock_guard lock(loaded().mutex);
  for (const Symbol& symbol : executable->symbols) {
    loaded().kernels.erase(reinterpret_cast<uint64_t>(symbol.address));
  }
  loaded().executables.erase(handle.handle);
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_get_symbol_by_name(hsa_executable_t handle, const char* name,
                                               const hsa_agent_t*, hsa_executable_symbol_t* found) {
  const auto executable = find_executable(handle);
  for (const Symbol& symbol : executable->symbols) {
    if (symbol.name == name) return answer(found, &symbol);
  }
  return HSA_STATUS_ERROR_INVALID_SYMBOL_NAME;
}

hsa_status_t hsa_executable_iterate_symbols(hsa_executable_t handle,
                                            hsa_status_t (*visit)(hsa_executable_t,
                                                                  hsa_executable_symbol_t, void*),
                                            void* data) {
  const auto executable = find_executable(handle);
  for (const Symbol& symbol : executable->symbols) {
    if (auto status = visit(handle, {reinterpret_cast<uint64_t>(&symbol)}, data)) return status;
  }
  return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_executable_symbol_get_info(hsa_executable_symbol_t handle,
                                            hsa_executable_symbol_info_t attribute, void* value) {
  const Symbol& symbol = *reinterpret_cast<const Symbol*>(handle.handle);
  switch (attribute) {
    case HSA_EXECUTABLE_SYMBOL_INFO_TYPE:
      return answer(value, kernel_name(symbol) ? HSA_SYMBOL_KIND_KERNEL : HSA_SYMBOL_KIND_VARIABLE);
    case HSA_EXECUTABLE_SYMBOL_INFO_NAME_LENGTH: return answer<uint32_t>(value, symbol.name.size());
    case HSA_EXECUTABLE_SYMBOL_INFO_NAME:
      symbol.name.copy(static_cast<char*>(value), symbol.name.size());
      return HSA_STATUS_SUCCESS;
    case HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT:
    case HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS: return answer(value, symbol.address);
    case HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_SIZE: return answer<uint32_t>(value, symbol.bytes);
    case HSA_EXECUTABLE_SYMBOL_INFO_VARIABLE_IS_CONST:
    case HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_DYNAMIC_CALLSTACK: return answer(value, false);
    default: fault("symbol attribute %#x is not modelled", attribute);
  }
}
