# Install or upgrade to ai-memory @VERSION@ on Windows: download, check, and run `init`.
# With -Yes, `init` asks nothing. For Windows PowerShell 5.1 and PowerShell 7.
#
# Piped into iex, this runs in the user's own session. So it keeps its variables in a block, and
# throws where a script would exit, which would close their window.
param([switch]$Yes)

& {
    $ErrorActionPreference = 'Stop'
    $url = '@WINDOWS_URL@'
    $wanted = '@WINDOWS_SHA256@'

    # These use .NET, since 5.1's own commands draw slow progress bars, take brackets in a path for
    # wildcards, and may not load when it is started from PowerShell 7.
    function Save-Download($path) {
        $protocols = [Net.ServicePointManager]::SecurityProtocol
        $client = New-Object Net.WebClient
        try {
            if ([int]$protocols) { # 0 leaves it to Windows; an older default lacks TLS 1.2
                [Net.ServicePointManager]::SecurityProtocol = $protocols -bor 3072
            }
            $client.DownloadFile($url, $path)
        } catch {
            $cause = $_.Exception.GetBaseException().Message
            throw "ai-memory: the download failed, and nothing was installed: $cause"
        } finally {
            $client.Dispose()
            [Net.ServicePointManager]::SecurityProtocol = $protocols
        }
    }

    function Get-Checksum($path) {
        $digest = [Security.Cryptography.SHA256]::Create().ComputeHash([IO.File]::ReadAllBytes($path))
        [BitConverter]::ToString($digest).Replace('-', '').ToLowerInvariant()
    }

    function Invoke-Init($program) {
        # With 'Stop', 5.1 can take any line on standard error for a failure.
        $ErrorActionPreference = 'Continue'
        try {
            if ($Yes) { & $program init --yes } else { & $program init }
        } catch {
            throw "ai-memory: the program does not start here; an antivirus or a policy may block it: $_"
        }
        if ($LASTEXITCODE) {
            throw "ai-memory: init failed with status $LASTEXITCODE. It is safe to run this again."
        }
    }

    if ($env:OS -ne 'Windows_NT') {
        throw 'ai-memory: on Linux and macOS, use @DOWNLOADS@/install.sh'
    }
    if (-not [Environment]::Is64BitOperatingSystem) {
        throw 'ai-memory: there is no build for 32-bit Windows'
    }

    # `init` copies the program into its data directory, so the download need not be kept.
    $scratch = [IO.Path]::Combine([IO.Path]::GetTempPath(), "ai-memory-install-$([Guid]::NewGuid())")
    $zip = [IO.Path]::Combine($scratch, 'download.zip')
    [void][IO.Directory]::CreateDirectory($scratch)
    try {
        Write-Host "Downloading $url"
        Save-Download $zip
        $found = Get-Checksum $zip
        if ($found -ne $wanted) {
            throw "ai-memory: the download is damaged, and nothing was installed: its SHA-256 is $found, not $wanted"
        }
        Add-Type -AssemblyName System.IO.Compression.FileSystem
        [IO.Compression.ZipFile]::ExtractToDirectory($zip, $scratch)
        Invoke-Init ([IO.Path]::Combine($scratch, 'ai-memory.exe'))
    } finally {
        # An antivirus may still hold a file, which is no reason to call the installation failed.
        try { [IO.Directory]::Delete($scratch, $true) } catch { Write-Warning "Could not remove $scratch" }
    }
}
