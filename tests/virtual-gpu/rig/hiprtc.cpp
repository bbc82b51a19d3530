// A library in front of the real hiprtc, which adds the recipe to each code object. It depends on
// the real library, so dlsym finds every other function there.
#include <dlfcn.h>

#include <map>
#include <mutex>

#include "recipe.h"

using vgpu::Recipe;

namespace {

using Program = void*;

std::mutex mutex;

Recipe& recipe_of(Program program) {
  static auto& recipes = *new std::map<Program, Recipe>;
  std::lock_guard lock(mutex);
  return recipes[program];
}

template <class... Arguments>
int call_real(const char* name, Arguments... arguments) {
  static void* const library = dlopen(REAL_LIBRARY, RTLD_NOW);
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...);
}

int code_with_recipe(Program program, std::string& code) {
  size_t bytes;
  if (int error = call_real("hiprtcGetCodeSize", program, &bytes)) return error;
  code.resize(bytes);
  if (int error = call_real("hiprtcGetCode", program, code.data())) return error;
  if (code.rfind(ELFMAG, 0) == 0) code = recipe_of(program).attach_to(code);
  return 0;
}

}  // namespace

extern "C" {

int hiprtcCreateProgram(Program* program, const char* source, const char* name, int count,
                        const char** headers, const char** names) {
  if (int error = call_real(__func__, program, source, name, count, headers, names)) return error;
  Recipe& recipe = recipe_of(*program) = {{name ? name : "kernel", source}, {}, {}};
  for (int i = 0; i < count; i++) recipe.headers.push_back({names[i], headers[i]});
  return 0;
}

int hiprtcCompileProgram(Program program, int count, const char** options) {
  recipe_of(program).options.assign(options, options + count);
  return call_real(__func__, program, count, options);
}

int hiprtcGetCodeSize(Program program, size_t* bytes) {
  std::string code;
  if (int error = code_with_recipe(program, code)) return error;
  *bytes = code.size();
  return 0;
}

int hiprtcGetCode(Program program, char* to) {
  std::string code;
  if (int error = code_with_recipe(program, code)) return error;
  code.copy(to, code.size());
  return 0;
}
}
