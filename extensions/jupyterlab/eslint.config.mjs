const browser = ["window", "document", "setTimeout", "clearTimeout", "URL", "URLSearchParams"];
const errors = [
  "no-undef", "no-unused-vars", "no-unreachable", "no-const-assign", "no-dupe-keys", "no-dupe-class-members",
  "no-shadow", "no-var", "no-eval", "no-implied-eval", "no-new-func", "prefer-const", "eqeqeq", "curly",
];

export default [
  {
    files: ["static/*.js"],
    languageOptions: { globals: Object.fromEntries(browser.map((name) => [name, "readonly"])) },
    rules: Object.fromEntries(errors.map((name) => [name, "error"])),
  },
];
