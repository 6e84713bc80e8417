/* Plugins log as printf does, and stable Rust cannot define such a function. */

#include <stdarg.h>
#include <stdio.h>

int (*allfold_log_wants)(int level);
void (*allfold_log_write)(int level, const char *text);

void allfold_log(int level, unsigned long subsystems, const char *file, int line, const char *format, ...) {
  (void)subsystems, (void)file, (void)line;
  if (!allfold_log_wants(level)) return;
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  allfold_log_write(level, text);
}
