class AiMemory < Formula
  desc "@SUMMARY@"
  homepage "@REPOSITORY@"
  version "@VERSION@"
  license "MIT"

@HOMEBREW_SOURCES@

  def install
    bin.install "ai-memory"
    doc.install "QUICKSTART.txt", "README.md", "docs", "licenses"
  end

  # Homebrew's sandbox keeps a formula out of the home folder, so it can't run `init` itself.
  def caveats
    <<~EOS
      To connect your agents, and after each upgrade to move their hooks to the new version:
        #{opt_bin}/ai-memory init
      The hooks run a copy of the program. Before you uninstall it:
        ai-memory uninstall --apply
    EOS
  end

  test do
    system bin/"ai-memory", "--data-dir", testpath/"data", "init"
    assert_path_exists testpath/"data/runtime"
  end
end
