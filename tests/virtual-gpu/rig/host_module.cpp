#include "host_module.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <regex>
#include <sstream>

#include "fault.h"
#include "settings.h"

namespace vgpu {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

std::string read_file(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

void write_file(const fs::path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  std::ofstream(path) << text;
}

// The build puts device.h beside this library.
std::string device_header() {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&device_header), &self);
  return read_file(fs::path(self.dli_fname).replace_filename("device.h"));
}

// No macro can give `extern __shared__` a meaning here, so each such array becomes a pointer.
std::string with_dynamic_shared(const std::string& text) {
  if (text.find("extern __shared__") == std::string::npos) return text;
  const std::regex array(R"(extern __shared__ ([^;\n]*\W)(\w+)\[\];)");
  return std::regex_replace(text, array, "$1* const $2 = (decltype($2))vgpu_dynamic_shared;");
}

Words compiler_command(const Recipe& recipe) {
  Words command{HOST_COMPILER, "-std=gnu++17", "-O1", "-g1", "-w", "-pipe", "-shared", "-fPIC",
                "-fno-plt", "-fno-weak", "-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing",
                "-Wl,-Bsymbolic", "-fsanitize=address,undefined", "-fno-sanitize-recover=all",
                // Every access becomes a call, which access.cpp receives before ASan does.
                "--param=asan-instrumentation-with-call-threshold=0"};
  for (const std::string access : {"load", "store"}) {
    for (const char* width : {"1", "2", "4", "8", "16", "N"}) {
      command.push_back("-Wl,--wrap=__asan_" + access + width);
    }
  }
  command.push_back("-Wl,--wrap=memcpy,--wrap=memmove,--wrap=memset");

  const std::string& architecture = settings().architecture;
  command.push_back("-D__" + architecture + "__");
  command.push_back("-D__GFX" + architecture.substr(3, architecture.size() - 5) + "__");
  command.push_back("-D__AMDGCN_WAVEFRONT_SIZE=" + std::to_string(settings().wave));
  for (const std::string& option : recipe.options) {
    for (const char* prefix : {"-D", "-U", "-std="}) {
      if (option.rfind(prefix, 0) == 0) command.push_back(option);
    }
  }
  return command;
}

bool succeeds(const Words& command) {
  std::vector<char*> arguments, environment;
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  for (char** variable = environ; *variable; variable++) {
    // The compiler is not to run on the virtual GPU.
    if (std::strncmp(*variable, "LD_", 3) != 0) environment.push_back(*variable);
  }
  environment.push_back(nullptr);
  pid_t child;
  if (posix_spawnp(&child, arguments[0], nullptr, nullptr, arguments.data(), environment.data())) {
    return false;
  }
  int status = -1;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  return status == 0;
}

// The sources stay beside the library, for the line numbers in a report.
fs::path build(const Recipe& recipe, const Words& kernels) {
  static const std::string& device = *new std::string(device_header());
  std::string unit = "#include \"device.h\"\n#include \"source.cu\"\n";
  for (const std::string& kernel : kernels) unit += "VGPU_ENTRY(" + kernel + ")\n";
  Words command = compiler_command(recipe);

  std::string key = device + unit + recipe.encode();
  for (const std::string& word : command) key += word;
  const fs::path folder =
      fs::path(settings().cache) / std::to_string(std::hash<std::string>{}(key));
  const fs::path library = folder / "kernels.so", unfinished = folder / "unfinished.so";

  fs::create_directories(folder);
  const int lock = open(folder.c_str(), O_RDONLY | O_CLOEXEC);
  while (flock(lock, LOCK_EX) < 0 && errno == EINTR) continue;
  if (!fs::exists(library)) {
    write_file(folder / "device.h", device);
    write_file(folder / "source.cu", with_dynamic_shared(recipe.source.text));
    write_file(folder / "unit.cpp", unit);
    for (const auto& header : recipe.headers) {
      write_file(folder / "include" / fs::path(header.name).relative_path(),
                 with_dynamic_shared(header.text));
    }
    command.insert(command.end(),
                   {"-I", folder / "include", folder / "unit.cpp", "-o", unfinished});
    if (!succeeds(command)) {
      fault("%s does not build for the host; device.h may lack something that it uses",
            recipe.source.name.c_str());
    }
    fs::rename(unfinished, library);
  }
  flock(lock, LOCK_UN);
  close(lock);
  return library;
}

}  // namespace

Entry HostModule::entry(const std::string& kernel) const {
  return reinterpret_cast<Entry>(dlsym(library, ("vgpu_entry_" + kernel).c_str()));
}

void* HostModule::variable(const std::string& name) const { return dlsym(library, name.c_str()); }

HostModule load_host_module(const Recipe& recipe, const Words& kernels) {
  const fs::path path = build(recipe, kernels);
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (!library) fault("%s", dlerror());
  link_map* loaded;
  dlinfo(library, RTLD_DI_LINKMAP, &loaded);

  HostModule module{library, {loaded->l_addr, 0}, {}};
  const std::string bytes = read_file(path);
  const ElfFile file(bytes);
  for (const Elf64_Phdr& segment : file.segments()) {
    module.image.bytes = std::max(module.image.bytes, segment.p_vaddr + segment.p_memsz);
  }
  // A __shared__ variable has become a function's static variable, whose symbol starts with _ZZ.
  for (const ElfFile::Symbol& symbol : file.symbols(SHT_SYMTAB)) {
    if (symbol.is_zeroed && symbol.name.rfind("_ZZ", 0) == 0) {
      module.shared.push_back({loaded->l_addr + symbol.offset, symbol.bytes});
    }
  }
  return module;
}

}  // namespace vgpu
